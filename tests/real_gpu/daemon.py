"""Runs an sgpu daemon and its hooks with no Slurm, apart from any sgpu that the node has."""

from __future__ import annotations

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .child import CheckError, end_with_parent
from .load import Span
from .plan import Deadline

# These variables would lead it to the node's own Slurm, sgpu, systemd or container engine.
FOREIGN_VARIABLES = (
    "SLURM",
    "SGPU_",
    "CUDA_",
    "ROCR_",
    "NOTIFY_SOCKET",
    "WATCHDOG_",
    "JOURNAL_STREAM",
    "DOCKER_",
    "CONTAINER_",
)
SECONDS_TO_STOP = 5.0
SECONDS_TO_START = 60.0


class Daemon:
    def __init__(self, program: Path, folder: Path, gpus: list[str], deadline: Deadline) -> None:
        """`gpus` has a UUID or a device file for each of the numbers that the hooks give."""
        self._program = program
        self._deadline = deadline
        self._log = folder / "daemon.log"
        self._process: subprocess.Popen[bytes] | None = None
        # With an empty folder as its PATH, it can run no Slurm command and send no mail.
        no_programs = folder / "bin"
        no_programs.mkdir()
        (folder / "slurm.conf").write_text("ClusterName=check\n")
        (folder / "sgpu.toml").write_text(
            f'state_dir = "{folder}/state"\n'
            f'socket = "{folder}/socket"\n'
            'node = "check"\n'
            "[slurm]\n"
            f'conf = "{folder}/slurm.conf"\n'
            f'bin_dir = "{no_programs}"\n'
            f"gpu_map = {json.dumps(gpus)}\n"
            "[containers]\n"
            "sockets = []\n"
            "rootless = false\n"
        )
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(FOREIGN_VARIABLES)
        }
        self._environment.update(SGPU_CONFIG=f"{folder}/sgpu.toml", PATH=str(no_programs))

    def _run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [str(self._program), *arguments],
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self._deadline.allow(),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise CheckError(f"`sgpu {arguments[0]}` did not answer.") from None
        except OSError as error:
            raise CheckError(f"Cannot run sgpu: {error.strerror}.") from None

    def version(self) -> str:
        return self._run("--version").stdout.strip()

    def gpus(self) -> list[dict[str, Any]]:
        """The cards from `sgpu gpus --json`."""
        answer = self._run("gpus", "--json")
        if answer.returncode:
            raise CheckError(f"`sgpu gpus` failed: {answer.stderr.strip()}")
        gpus: list[dict[str, Any]] = json.loads(answer.stdout)["gpus"]
        return gpus

    def start(self) -> None:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [str(self._program), "daemon"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        until = time.monotonic() + self._deadline.allow(SECONDS_TO_START)
        while True:
            answer = self._run("history", "--all")
            if answer.returncode == 0 and "still starting" not in answer.stderr:
                return
            if self._process.poll() is not None:
                raise CheckError(f"The daemon exited: {' '.join(self.log()[-3:])}")
            if time.monotonic() > until:
                raise CheckError(f"The daemon did not start: {answer.stderr.strip()}")
            time.sleep(0.3)

    def hook(self, kind: str, job: int, gpu: int = 0) -> Span:
        """Runs `sgpu hook` as Slurm would. The hook read the clock somewhere inside the span."""
        before = time.monotonic()
        answer = self._run(
            "hook",
            kind,
            SLURM_JOB_ID=str(job),
            SLURM_JOB_UID=str(os.getuid()),
            SLURM_JOB_USER="check",
            SLURM_JOB_RESTART_COUNT="0",
            SLURM_JOB_GPUS=str(gpu),
            CUDA_VISIBLE_DEVICES=str(gpu),
            ROCR_VISIBLE_DEVICES=str(gpu),
        )
        span = Span(before, time.monotonic())
        if answer.returncode or answer.stderr:
            raise CheckError(f"The {kind} hook failed: {answer.stderr.strip()}")
        return span

    def ended_run(self, job: int) -> dict[str, Any]:
        """The job's run from `sgpu job --json`, once the daemon has closed it."""
        until = time.monotonic() + self._deadline.allow()
        while True:
            answer = self._run("job", str(job), "--json")
            if answer.returncode:
                raise CheckError(f"`sgpu job` failed: {answer.stderr.strip()}")
            runs: list[dict[str, Any]] = json.loads(answer.stdout)["runs"]
            if runs and runs[-1]["end"]:
                return runs[-1]
            if time.monotonic() > until:
                raise CheckError(f"The daemon did not record the end of job {job}.")
            time.sleep(0.3)

    def log(self) -> list[str]:
        if not self._log.exists():
            return []
        return self._log.read_text(encoding="utf-8", errors="replace").splitlines()

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SECONDS_TO_STOP)
            self._process.kill()
            self._process = None
