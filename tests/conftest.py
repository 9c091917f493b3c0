import pytest

from reftrain.cli import main
from reftrain.conformance.conftest import matrix_of, shared_folder  # noqa: F401


@pytest.fixture
def matrix(matrix_of):  # noqa: F811
    return matrix_of("cpu")


@pytest.fixture
def refusal(capsys):
    """Runs the command line, which must exit 2 with one message, and gives that message."""

    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 2
        message = capsys.readouterr().err
        assert message.startswith("reftrain: error: ")
        assert "Traceback" not in message
        return message

    return run
