# Lets the suite run from a checkout that is not installed. When it is, pytest loads the plugin only once.
pytest_plugins = ["reftrain.plugin"]
