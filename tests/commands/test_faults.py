"""Workers that die, freeze, stall or are told to stop. bench/ holds the limits on time."""

import errno
import signal
import socket
import subprocess
import sys

import pytest

from running import Running, file_fault, send, wait_until
from support import (
    ROOT,
    at_step,
    bitflock,
    error_of,
    logged_steps,
    results_in,
    summary_of,
    under_mpirun,
)

HOST = socket.gethostname()
ENDLESS = ["train.steps=1999"]  # the most at which every step is logged
# Slow enough to be caught at work on any machine.
DAWDLING = file_fault("*/metrics.jsonl", "sleep", 0.05)


@pytest.fixture
def train(model, data, tmp_path):
    return ["train", model, "--data", data, "--out", tmp_path / "run", "train.slice=4"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(("workers", "victim"), [(1, 0), (3, 0), (3, 2)])
@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "was killed by signal 9 (Killed)"), (signal.SIGSTOP, "fell silent")],
)
def test_a_lost_worker_is_named_with_its_host_and_work(number, cause, workers, victim, train, out):
    limits = ["fleet.timeout=3", *ENDLESS]
    with Running(*train, *limits, f"--workers={workers}", fault=DAWDLING) as run:
        wait_until(lambda: logged_steps(out) > 30)
        send(run.workers()[victim], number)
        assert run.finish() == 1
        _, message = run.messages().split("error: ")
    assert message.startswith(f"worker {victim} on {HOST} {cause} while training step ")
    assert message.endswith(f"\n  continue with: bitflock resume {out} --workers {workers}\n")
    assert summary_of(out)["status"] == "failed"


@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_worker_is_named_under_the_users_own_mpirun(victim, train, out):
    mpirun = under_mpirun("-n", 3)
    with Running(*train, *ENDLESS, "fleet.timeout=3", prefix=mpirun, fault=DAWDLING) as run:
        wait_until(lambda: logged_steps(out))
        send(run.workers()[victim], signal.SIGSTOP)
        assert run.command.wait(60) == 1
        wait_until(lambda: not run.processes())
        _, message = run.messages().split("error: ")
    assert message.startswith(f"worker {victim} on {HOST} fell silent")


def test_a_run_that_is_suspended_as_a_whole_has_lost_nobody(train, out):
    with Running(*train, "train.steps=40", "fleet.timeout=2", "--workers=2", fault=DAWDLING) as run:
        wait_until(lambda: logged_steps(out))
        processes = run.processes()
        for process in processes:
            send(process, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            run.command.wait(5)
        for process in processes:
            send(process, signal.SIGCONT)
        assert run.finish() == 0, run.messages()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_read_that_never_returns_is_named(workers, train, data):
    stuck = file_fault("*/train/red/005.png", "sleep", 1000, worker=workers - 1)
    limits = ["fleet.timeout=2", "fleet.stall=3", f"--workers={workers}"]
    message = error_of(*train, *limits, fault=stuck, status=1)
    assert message.startswith(f"worker {workers - 1} on {HOST} is stuck while ")
    assert f"reading '{data}/train/red/005.png'" in message
    assert "raise fleet.stall" in message


def test_an_exception_on_one_worker_is_named(train):
    failing = file_fault("*.png", "fail", errno.EIO, worker=1, nth=150)
    message = error_of(*train, *ENDLESS, "data.cache=0", "--workers=3", fault=failing, status=1)
    assert f".png': Input/output error (worker 1 on {HOST})" in message


def test_running_out_of_memory_names_the_setting_and_keeps_the_checkpoint(data, out):
    large = ["data.size=[1024,1024]", "train.batch=40", "train.slice=40", "--threads=1"]
    command = ["train", "zoo:resnet20", "--data", data, "--out", out, *large]
    message = error_of(*command, prefix=["prlimit", f"--data={2 << 30}"], status=1)
    assert message.startswith("out of memory")
    assert "train.slice" in message
    assert list(out.glob("checkpoint/*.ckpt"))


def test_divergence_leaves_the_last_finite_checkpoint(train, out):
    diverging = ["train.optimizer=sgd", "train.lr=1e12", "checkpoint.steps=1", *ENDLESS]
    message = error_of(*train, *diverging, status=1)
    assert message.endswith("lower train.lr\n")
    assert summary_of(out)["steps"] > 0
    assert error_of("resume", out, status=1) == message


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_last_step_and_says_how_to_go_on(number, workers, train, out):
    with Running(*train, *ENDLESS, f"--workers={workers}", fault=DAWDLING) as run:
        wait_until(lambda: logged_steps(out))
        send(run.command.pid, number)
        assert run.finish() == 128 + number
        assert run.messages().endswith(f"bitflock resume {out} --workers {workers}\n")
        assert "error" not in run.messages()
    steps = logged_steps(out)
    assert (summary_of(out)["status"], summary_of(out)["steps"]) == ("stopped", steps)
    with Running("resume", out, fault=at_step(2, "raise", number)) as run:
        assert run.finish() == 128 + number
        assert f"resuming train after step {steps}\n" in run.messages()
    assert logged_steps(out) == steps + 2


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_worker(train, out):
    with Running(*train, *ENDLESS, "--workers=2", fault=at_step(3, "sleep", 1000)) as run:
        wait_until(lambda: logged_steps(out) == 2)
        wait_until(lambda: run.command.send_signal(signal.SIGINT) or run.command.poll(), pause=0.3)
        assert run.finish() == 130


@pytest.mark.parametrize("workers", [1, 3])
def test_no_process_outlives_a_killed_command_even_a_frozen_one(workers, train, out):
    with Running(*train, *ENDLESS, f"--workers={workers}", fault=DAWDLING) as run:
        wait_until(lambda: logged_steps(out))
        send(run.workers()[workers - 1], signal.SIGSTOP)
        run.command.kill()
        assert run.finish() == -signal.SIGKILL


@pytest.mark.parametrize(("retries", "status"), [(1, 1), (2, 0)])
def test_retries_resume_after_a_loss(retries, status, train, out, tmp_path):
    settings = ["train.steps=10", "checkpoint.steps=2"]
    dying = at_step(5, "raise", signal.SIGKILL)  # so each attempt gains four steps
    with Running(*train, *settings, "--workers=2", f"--retries={retries}", fault=dying) as run:
        assert run.finish() == status
        assert run.messages().count("trying again") == retries
    bitflock("resume", out)
    broken = results_in(out)
    bitflock(*train, *settings, "--force")
    assert broken == results_in(out)


def test_the_short_form_of_the_chaos_benchmark():
    command = [sys.executable, ROOT / "bench/chaos.py", "--faults=12", "--untimed"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "12 faults in " in result.stdout
