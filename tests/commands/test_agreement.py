"""Workers that were started with different things, and the command that checks them."""

import shutil
import signal

import pytest

from running import PROGRAM, Running
from support import (
    OPEN_MPI_5,
    PLAIN,
    at_step,
    bitflock,
    error_of,
    results_in,
    save_classifier,
    summary_of,
    under_mpirun,
)


def with_odd_worker(usual, odd):
    """Runs two usual workers and a third, whose words are `odd`. Returns status and messages."""
    prefix = under_mpirun("-n", 2)
    with Running(*usual, ":", "-n", 1, *odd, prefix=prefix) as run:
        return run.command.wait(120), run.messages()


@pytest.mark.parametrize("what", ["build", "setting", "model", "data", "command"])
def test_a_difference_is_refused_by_name(what, model, data, tmp_path):
    usual = ["qat", model, "--data", data, "--out", tmp_path / "run", "train.steps=2"]
    odd = [PROGRAM, *usual]
    match what:
        case "build":
            odd[0] = shutil.copy(PROGRAM, tmp_path)
            with open(odd[0], "ab") as program:
                program.write(b"another build")
            expected = "the build of bitflock must be the same"
        case "setting":
            odd.append("seed=5")
            expected = "seed is 5 for worker 2"
        case "model":
            odd[2] = save_classifier(tmp_path / "other.onnx", softmax=True)
            expected = "the model must be the same"
        case "data":
            odd[4] = shutil.copytree(data, tmp_path / "copy")
            (odd[4] / "train/red/005.png").unlink()
            expected = "'train/red/005.png' is missing for worker 2"
        case _:
            odd[1] = "train"
            expected = "its name is train for worker 2"
    status, messages = with_odd_worker(usual, odd)
    assert (status, messages.count("error: ")) == (2, 1), messages
    assert expected in messages
    assert not (tmp_path / "run").exists()


def test_another_kind_of_cpu_and_path_runs_with_a_warning(model, data, tmp_path):
    settings = ["--out", tmp_path / "run", "train.steps=4", "checkpoint.steps=1"]
    copy = shutil.copytree(data, tmp_path / "copy")
    odd = ["env", "ATEN_CPU_CAPABILITY=default", PROGRAM, "train", model, "--data", copy, *settings]
    status, messages = with_odd_worker(["train", model, "--data", data, *settings], odd)
    assert status == 0, messages
    assert "the promise of the same bytes does not hold" in messages
    assert summary_of(tmp_path / "run")["status"] == "done"


@pytest.mark.parametrize("pmi2", [{}, {"PMI_RANK": "0", "PMI_SIZE": "4", "PMI_FD": "9"}])
def test_tasks_that_srun_did_not_join_are_refused(pmi2, model, data):
    unjoined = {"SLURM_STEP_NUM_TASKS": "4", **pmi2}
    with Running("eval", model, "--data", data, environment=unjoined) as run:
        assert run.finish() == 2
        assert "srun --mpi=pmix" in run.messages()


def test_a_step_of_one_task_starts_its_own_workers():
    step = {"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}
    assert "ok (2 workers sum" in bitflock("doctor", "--workers=2", environment=step).stdout


def test_workers_and_hosts_must_fit():
    assert "does not match" in error_of("doctor", "--workers=3", "--hosts=localhost:2")


def test_the_doctor_names_the_fast_paths_and_tests_an_exchange():
    alone, together = (bitflock("doctor", *flags).stdout for flags in ([], ["--workers=3"]))
    assert all(row in alone for row in ("vector kernels", "int8 forward", "not tested"))
    assert "ok (3 workers sum" in together


def test_version_5_of_the_engine_gives_the_same_bytes_and_names_a_killed_worker(
    model, data, tmp_path
):
    if not OPEN_MPI_5.exists():
        pytest.skip("Open MPI 5 is not installed")
    newer = {"LD_LIBRARY_PATH": str(OPEN_MPI_5 / "lib")}
    assert "Open MPI v5" in bitflock("doctor", "--workers=2", environment=newer).stdout
    command = ["train", model, "--data", data, *PLAIN, "train.steps=6", "train.slice=2", "--out"]
    killing = at_step(3, "raise", signal.SIGKILL)
    words = [*command, tmp_path / "run", "--workers=2"]
    message = error_of(*words, status=1, environment=newer, fault=killing)
    assert "worker 0" in message
    assert "killed by signal 9" in message
    bitflock("resume", tmp_path / "run", "--workers=3", environment=newer)
    bitflock(*command, tmp_path / "alone")
    assert results_in(tmp_path / "run") == results_in(tmp_path / "alone")
