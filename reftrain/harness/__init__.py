"""Starting ranks and sharing finished runs between tests."""
