"""Real PostgreSQL and a real S3 server (rclone's), on loopback. .ci/servers installs them."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import boto3
import mlflow
import pytest

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.journal import Journal
from pipeline.store.tracking import link

pytestmark = pytest.mark.service
PASSWORD, SECRET_KEY = "made-up-password", "made-up-secret-key"
WEIGHTS = bytes(range(256)) * 40_000  # Over the 8 MB at which boto3 uploads in parts.


def program(name):
    folders = [Path(sys.prefix, "servers/bin"), *Path("/usr/lib/postgresql").glob("*/bin")]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    assert found, f"{name} is missing. Run .ci/servers."
    return found


@pytest.fixture(scope="module")
def postgres(serving):
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "password").write_text(PASSWORD)
        if user:
            shutil.chown(home, user)
        create = ["-D", "data", "-U", "ann", "--pwfile=password", "-A", "md5", "-E", "UTF8", "-N"]
        subprocess.run([program("initdb"), *create], cwd=home, user=user, check=True)
        command = [program("postgres"), "-D", "data", "-F", "-h", "127.0.0.1", "-k", ""]
        with serving([*command, "-p", "PORT"], home, user=user) as port:
            address = f"ann:{PASSWORD}@127.0.0.1:{port}/postgres"
            ready = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            while subprocess.run(ready).returncode == 1:
                time.sleep(0.1)
            yield f"postgresql+psycopg2://{address}"


@pytest.fixture(scope="module")
def bucket(serving, tmp_path_factory):
    """The folder in which the server keeps the bucket `runs`. Change it through S3 alone.

    rclone caches listings, and with `--dir-cache-time=0s` it spins until requests time out.
    """
    home = tmp_path_factory.mktemp("s3")
    (home / "buckets/runs").mkdir(parents=True)
    command = [program("rclone"), "serve", "s3", "buckets", "--addr=127.0.0.1:PORT", "--config="]
    command += [f"--auth-key=ann,{SECRET_KEY}"]
    with serving(command, home) as port, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "MLFLOW_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "ann",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        }.items():
            patch.setenv(name, value)
        yield home / "buckets/runs"


@pytest.fixture(params=["directly", "through a server"])
def client(request, postgres, bucket, mlflow_server, project, monkeypatch):
    """Runs go to an experiment whose files are in the bucket."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.param)
    if request.param == "directly":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres)
        mlflow.MlflowClient(postgres).create_experiment(request.param, "s3://runs/direct")
        yield mlflow.MlflowClient(postgres)
        return
    arguments = (f"--backend-store-uri={postgres}", "--artifacts-destination=s3://runs/proxied")
    with mlflow_server(*arguments) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        yield mlflow.MlflowClient(f"http://127.0.0.1:{port}")


def test_a_run_arrives_whole_and_is_rebuilt_after_a_loss(
    client, bucket, project, new_run, log_steps, history, add_model, cli, capsys
):
    name = f"doubler-{project.name}"
    folder = new_run(settings={"exporter": {"mlflow": {"register_as": name}}, "odd": "a\0b"})
    with tracking.mirror(folder, TrackingOptions()):
        log_steps(folder, range(1, 1202))
        with closing(Journal(folder.inventory.add(folder.journal_file), 2**60)) as journal:
            journal.log(1, {"lost": math.nan, "huge": math.inf, "MAP@k": 0.5})
        folder.inventory.add(folder.weights_file()).write_bytes(WEIGHTS)
        add_model(folder)
        folder.update(status="finished", objective=0.25, ended_at=time.time())
    assert "tracking is behind" not in capsys.readouterr().err
    run_id = folder.read_result().run_id
    assert cli("sync").out == "Runs: 1 up to date.\n"

    client.delete_run(run_id)
    for stored in list(boto3.resource("s3").Bucket("runs").objects.all()):
        stored.delete()
    assert not [file for file in bucket.rglob("*") if file.is_file()]
    assert cli("sync").out == "Runs: 1 sent.\n"
    run = client.get_run(run_id)
    assert (run.info.status, run.info.lifecycle_stage) == ("FINISHED", "active")
    assert (run.data.metrics["objective"], run.data.params["odd"]) == (0.25, "a\\0b")
    assert math.isnan(run.data.metrics["lost"])
    assert history(client, folder) == [(step, 1 / step) for step in range(1, 1202)]
    (stored,) = bucket.rglob(f"{run_id}/artifacts/model.safetensors")
    assert stored.read_bytes() == WEIGHTS
    assert mlflow.pyfunc.load_model(f"models:/{name}/1").predict([2.0]) == [4.0]
    assert len(client.search_model_versions(f"name = '{name}'")) == 1

    files = [file for top in (project, bucket) for file in top.rglob("*") if file.is_file()]
    written = b"".join([str(run).encode(), *(file.read_bytes() for file in files)])
    assert PASSWORD.encode() not in written
    assert SECRET_KEY.encode() not in written


def test_wrong_credentials_cost_one_warning_and_sync_sends_the_rest(
    postgres, bucket, new_run, cli, capsys, monkeypatch
):
    client = mlflow.MlflowClient(postgres)
    client.create_experiment("guarded", "s3://runs/guarded")
    folder = new_run(status="finished")
    capsys.readouterr()
    wrong = postgres.replace(PASSWORD, "wrong-password")
    tracking.update(folder, TrackingOptions(uri=wrong, experiment="guarded"))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "authentication failed" in warning
    assert "wrong-password" not in warning

    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-key")
        link.sender_process().stop()  # boto3 keeps the keys that it first read.
        assert "SignatureDoesNotMatch" in cli("sync", "--uri", postgres).err
    link.sender_process().stop()
    run_id = folder.read_result().run_id
    assert client.get_run(run_id).info.status == "FINISHED"
    assert cli("sync", "--uri", postgres).out == "Runs: 1 sent.\n"
    assert (bucket / "guarded" / run_id / "artifacts/config.yaml").is_file()
