"""Other systems are simulated: their name, and for Windows the modules and functions that it lacks."""

import subprocess
import sys

import pytest

from reftrain.runner import platforms

WINDOWS = """
import mmap, os, platform, signal, socket, sys
import pytest
platform.system = lambda: "Windows"
sys.modules.update(dict.fromkeys("fcntl grp pty pwd resource termios tty".split()))
lacking = {
    os: "fork killpg setsid getpgid register_at_fork sched_getaffinity sched_setscheduler mkfifo O_NOFOLLOW WNOHANG",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGCHLD SIGALRM SIGPIPE SIGQUIT alarm pthread_sigmask",
    socket: "AF_UNIX",
    mmap: "PROT_READ MAP_PRIVATE MAP_ANONYMOUS",
}
for module, names in lacking.items():
    for name in names.split():
        delattr(module, name)
"""
PYTEST = "raise SystemExit(pytest.main())"
COMMAND = "from reftrain.cli import main; raise SystemExit(main())"


@pytest.fixture
def on_windows(tmp_path, monkeypatch):
    # Other plugins in this environment are not under test.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "reftrain.plugin")

    def run(program, *arguments):
        command = [sys.executable, "-c", WINDOWS + program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr).strip()

    return run


def test_another_projects_tests_run_on_windows(on_windows, tmp_path):
    (tmp_path / "test_theirs.py").write_text("import sys\ndef test_theirs(): assert 'reftrain.plugin' in sys.modules")
    status, output = on_windows(PYTEST, "-q")
    assert (status, "1 passed" in output, "reftrain" in output) == (0, True, False), output


@pytest.mark.parametrize(
    ("program", "arguments", "expected"),
    [
        (PYTEST, "--pyargs reftrain.conformance", 4),
        (PYTEST, "--reftrain-megatron=0.21.0", 4),
        (COMMAND, "train", 2),
        (COMMAND, "compare --resume-on on.log", 2),
    ],
)
def test_windows_is_refused_in_one_line(on_windows, program, arguments, expected):
    status, output = on_windows(program, *arguments.split())
    assert (status, "WSL" in output, output.count("\n")) == (expected, True, 0), output


@pytest.mark.parametrize("command", ["explain job.sh", "baselines diff"])
def test_megatron_is_refused_without_linux_or_without_a_wheel(refusal, monkeypatch, command):
    monkeypatch.setattr(platforms, "_FIRST_PYTHON_WITHOUT_WHEELS", sys.version_info[:2])
    assert "wheels only for Python 3.11 to 3.13" in refusal(*command.split(), "--megatron", "0.21.0")
    platforms.refuse_where_megatron_cannot_run(".")
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    assert "only on Linux" in refusal(*command.split(), "--megatron", ".")
