"""Processes that stay alive between cases, and form a fresh group on loopback for each."""

import datetime
import importlib.util
import inspect
import itertools
import multiprocessing
import os
import sys
import traceback
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

# How long a case may take. It only turns a hang into a failure.
DEADLINE = 240


@cache
def _module(path):
    spec = importlib.util.spec_from_file_location(f"rank_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    while job := pipe.recv():
        path, name, arguments, store, rank, size, timeout, backend = job
        try:
            case = getattr(_module(path), name)
            limit = datetime.timedelta(seconds=DEADLINE)
            dist.init_process_group(backend, f"file://{store}", limit, size, rank)
            if timeout:
                dist.barrier()
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout))
            torch.manual_seed(0)
            case(rank, size, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        pipe.recv()  # Leaving early would break the connections of ranks that are still working.
        if dist.is_initialized():
            dist.destroy_process_group()


class Ranks:
    def __init__(self, folder, preload=()):
        self.preload = ["pytest", "torch", "turnout", *preload]
        self.stores = (folder / f"store{number}" for number in itertools.count())
        self.workers = []

    def _start(self, size):
        # The server imports torch once, and each worker is a fork of it.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(self.preload)
        while len(self.workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def run(self, size, case, *arguments, timeout=None, dying=(), backend="gloo"):
        """Calls `case(rank, size, *arguments)` on each rank. `timeout` is the group's."""
        self._start(size)
        store, workers, problems = next(self.stores), self.workers[:size], []
        for rank, (_, pipe) in enumerate(workers):
            where = inspect.getfile(inspect.unwrap(case)), case.__name__
            pipe.send((*where, arguments, store, rank, size, timeout, backend))
        for rank, (_, pipe) in enumerate(workers):
            try:
                problem = pipe.recv() if pipe.poll(2 if problems else DEADLINE) else "no answer"
            except (EOFError, ConnectionError):
                problem = None if rank in dying else "died"
            if problem:
                problems.append(f"rank {rank}: {problem}")
        if problems or dying or backend != "gloo":
            self.stop()
        else:
            for _, pipe in workers:
                pipe.send(None)
        assert not problems, "\n".join(problems)

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
