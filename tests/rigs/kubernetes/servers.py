"""Run inside the rig's namespaces: start the API server and MinIO, and be the kubelet until stdin closes."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.rigs.kubernetes.kubelet import API_PORT, Kubelet
from tests.rigs.minio import Minio
from tests.rigs.programs import program, wait_for

MINIO_PORT = 9000

# Each signs in with its name as its token.
_USERS = {"admin": "system:masters", "laptop": "people", "stranger": "people"}


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


def isolate(folder):
    """Nothing in here can reach another address, nor see this machine's own service account."""
    run("ip", "link", "set", "lo", "up")
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    socket.sethostname("rig")
    (folder / "hosts").write_text("127.0.0.1 localhost rig\n")
    run("mount", "--bind", folder / "hosts", "/etc/hosts")
    run("mount", "-t", "tmpfs", "rig", "/run")


def write_settings(folder):
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=rig -addext subjectAltName=IP:127.0.0.1"
    run("openssl", *certificate.split(), "-keyout", folder / "tls.key", "-out", folder / "tls.crt")
    (folder / "tokens.csv").write_text("".join(f"{u},{u},{u},{group}\n" for u, group in _USERS.items()))
    rules = [{"level": "Metadata", "omitStages": ["RequestReceived"]}]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy"}
    (folder / "audit.json").write_text(
        json.dumps(policy | {"rules": [{"level": "None", "users": ["admin"]}, *rules]})
    )
    server = {"server": f"https://127.0.0.1:{API_PORT}", "certificate-authority": str(folder / "tls.crt")}
    for user in _USERS:
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "rig", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": user, "namespace": "pvdask"}}],
            "current-context": "rig",
        }
        (folder / f"{user}.kubeconfig").write_text(json.dumps(config))


def start(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        subprocess.Popen([program(name), *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def start_api_server(folder):
    admin = f"--kubeconfig={folder}/admin.kubeconfig"
    start(folder, "etcd", "--data-dir=/run/etcd")
    start(
        folder,
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={API_PORT}",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=127.96.0.0/24",
        "--kubelet-preferred-address-types=InternalIP",
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=rig",
        f"--service-account-key-file={folder}/tls.key",
        f"--service-account-signing-key-file={folder}/tls.key",
        f"--audit-policy-file={folder}/audit.json",
        f"--audit-log-path={folder}/audit.log",
    )
    ask = [program("kubectl"), admin, "get", "--raw=/readyz"]
    wait_for(lambda: subprocess.run(ask, capture_output=True).returncode == 0, "the API server", pause=0.7)


async def serve(kubelet):
    closed = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, closed.set)
    tasks = [asyncio.create_task(kubelet.run()), asyncio.create_task(closed.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main(folder, compiled_folder):
    try:
        isolate(folder)
        write_settings(folder)
        (folder / "pods").mkdir()
        Minio(folder / "minio", MINIO_PORT).start()
        start_api_server(folder)
        print("ready", flush=True)
        asyncio.run(serve(Kubelet(folder, compiled_folder)))
    finally:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
