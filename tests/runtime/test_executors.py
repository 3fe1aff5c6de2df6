"""Sweeps and audits on a real Dask cluster, on loopback."""

import os

import pytest
import torch

import whymiss as wm
from tests.runtime import quick
from whymiss.runtime.workers.executors import Job, Runner


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        quick.workers(),
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_a_sweep_keeps_each_shapes_states_in_one_task(client):
    from distributed import get_task_stream

    with get_task_stream(client) as stream:
        sweep = wm.sweep(torch.nn.SiLU(), [(4,), (8,)], executor=client.get_executor())
    assert sweep.table.observed.tolist() == ["cold", "disk", "memory"] * 2
    assert len(stream.data) == 2


@pytest.mark.slow
def test_an_audit_takes_the_client_itself(client):
    def build(config):
        return lambda x: x * config["k"], (torch.ones(2),)

    config = {"k": 1, "verbose": False}
    vary = {"k": 2, "verbose": None}
    audit = wm.audit(build, config, vary, lambda config: config["verbose"], executor=client)
    assert audit.table.verdict.tolist() == ["wrong_hit", "needless_key"]


def variables():
    yield [os.environ.get(name) for name in ("KERNEL_ROUTE", "OMP_NUM_THREADS", "HF_TOKEN")]


@pytest.mark.slow
def test_workers_start_from_the_callers_variables_but_get_no_credential(client, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTE", "fused")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "aB3dE6gH9" * 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert list(Runner(client).run([Job(variables, ())])) == [(0, ["fused", None, None])]
