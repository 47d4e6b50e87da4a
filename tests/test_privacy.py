"""A run's folder is safe to attach. Every secret here is made up, and every fault is SIMULATED."""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import NO_CPU_FLAGS, as_json, calls, cures, hangbisect, program, write

from hangbisect import Result, to_json, write_report
from hangbisect.report.shown_script import without_home
from hangbisect.under_test.common.identity import without_identity
from hangbisect.under_test.common.secrets import Encoded, Secrets

KEY, TOKEN, PASSWORD = "k3y-0f-th3-4p1", "t0ken.of.the.shell", 'it\'s "$ecret" \\9'
SHAPED = "hf_" + "MadeUp0" * 4
UUID = "GPU-1a2b3c4d-0000-1111-2222-333344445555"
QUICK = ("--out", "out", *NO_CPU_FLAGS)


def files_with(*secrets):
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert files
    return [(str(path), secret) for path in files for secret in secrets if secret.encode() in path.read_bytes()]


def run_by_hand(script, **env):
    return subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("given", "sealed"),
    [
        ("app --api-key abc --tokens 1024", "app --api-key <secret:API_KEY> --tokens 1024"),
        ("app --token=abc --password 1234", "app --token=<secret:TOKEN> --password <secret:PASSWORD>"),
        (
            "env HF_TOKEN=abc PGPASSWORD=d,e app",
            "env HF_TOKEN=<secret:HF_TOKEN> PGPASSWORD=<secret:PGPASSWORD> app",
        ),
        ("srun --export=ALL,HF_TOKEN=abc,A=1", "srun --export=ALL,HF_TOKEN=<secret:HF_TOKEN>,A=1"),
        ("app postgres://me:p@ss@db/x", "app postgres://me:<secret:PASSWORD>@db/x"),
        ("app --key 9f8e7d6c5b4a --auth=basic", "app --key <secret:KEY> --auth=basic"),
        (f"app {SHAPED}", "app <secret:HF_TOKEN>"),
        ("app --token a1 --token b2", "app --token <secret:TOKEN> --token <secret:TOKEN_2>"),
        (f"docker run --gpus device={UUID}", "docker run --gpus device=<secret:GPU_UUID>"),
    ],
)
def test_what_is_sealed(given, sealed):
    as_words, as_text = Secrets({}), Secrets({})
    assert as_words.seal_words(given.split()) == sealed.split() and as_words.reveal(sealed) == given
    assert as_text.seal_text(given, is_command=True) == sealed and as_text.reveal(sealed) == given


@pytest.mark.parametrize(
    "text",
    [
        "--tokens 1024 --max-new-tokens 5 --tokenizer gpt2 --key q --token 50256 --token {n} --token $HF_TOKEN",
        "TOKENIZERS_PARALLELISM=false HF_TOKEN_PATH=/run/a1b2c3d4 SSH_AUTH_SOCK=/tmp/ssh-a1b2c3d4/agent",
        "--eos-token </s> --pad_token pad --use-auth-token --state-key model.layers.12.weight --keys k_proj",
        "hf_hub_download task-specific-tuning2 sk-learn http://example.invalid:8080/a@b --monkey banana12",
    ],
)
def test_what_is_no_secret(text):
    secrets = Secrets({})
    assert secrets.seal_words(text.split()) == text.split()
    assert secrets.seal_text(text, is_command=True) == secrets.hide(text) == text


def test_a_short_or_common_value_stays_in_other_text():
    secrets = Secrets(
        {"A_TOKEN": "1", "B_SECRET": "true", "C_PASSWORD": "op", "D_PASSWORD": "linear", "E": "x1y2z3"}
    )
    text = "linear op 1 is true: x1y2z3\n    login(token=args.token, password=ask())\nunexpected token: comma"
    assert secrets.hide(text) == text
    assert secrets.hide("C_PASSWORD=op") == "C_PASSWORD=<secret>"


@pytest.mark.parametrize(
    "said",
    [
        f"NVRM: GPU at PCI:0000:01:00: {UUID}",
        "NVRM: GPU Board Serial Number: 1a2b3c4d",
        "amdgpu: unique_id: 1a2b3c4d",
        "{'Authorization': 'Bearer 1a2b3c4d'}",
        "Command '['app', '--api-key', '1a2b3c4d']' returned 1",
        "401 for url: https://example.invalid/v1?api_key=1a2b3c4d&n=1",
        '{"accessToken": "1a2b3c4d"}',
        "Authorization: token 1a2b3c4d",
        "https://1a2b3c4d1a2b3c4d@example.invalid/repo",
    ],
)
def test_a_secret_that_we_were_never_given_is_hidden_by_its_form(said):
    assert "1a2b3c4d" not in Secrets({}).hide(said)


def test_a_command_with_secrets_is_searched_resumed_and_run_again_by_hand():
    fault = program(f"""
        assert sys.argv[2:] == ["--api-key", {KEY!r}, "--password", {PASSWORD!r}], "not given"
        assert os.environ["HF_TOKEN"] == {TOKEN!r} and from_setup == "s3tup-only", "not given"
        if n > 2:
            sys.exit(f"refused: {{sys.argv[3]}} {{os.environ['HF_TOKEN']}} {{os.environ.get('REMOTE_SECRET')}}")
    """)
    setup = write(
        "setup.py", 'import builtins\naccess_token: str = f"s3tup-only"\nbuiltins.from_setup = access_token\n'
    )
    options = [
        *("--dim", "n=4", "--keep", "HF_TOKEN", "--setup", setup, "--max-hangs", "1"),
        *(
            "--launcher",
            "env REMOTE_SECRET=rem0te-only",
            "--control",
            "test 'c0ntrol-pw' = c0ntrol-pw # --token c0ntrol-pw",
        ),
        *("--recover", "true --password rec0ver-pw"),
    ]
    shell = {"HF_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": UUID}
    command = [fault, "{n}", "--api-key", KEY, "--password", PASSWORD]
    first = as_json("run", *QUICK, *options, "--", *command, env=shell)
    assert first.json["status"] == "budget" and first.finding["message"] == "refused: <secret> <secret> <secret>"

    before = Path("out/journal.jsonl").read_bytes()
    refused = hangbisect("resume", "out", env=shell)
    assert refused.code == 2 and "PASSWORD_2 (from --recover)" in refused.err and "HF_TOKEN" not in refused.err
    assert Path("out/journal.jsonl").read_bytes() == before

    for_the_repro = {"HF_TOKEN": TOKEN, "API_KEY": KEY, "PASSWORD": PASSWORD, "ACCESS_TOKEN": "s3tup-only"}
    for_the_run = {"REMOTE_SECRET": "rem0te-only", "TOKEN": "c0ntrol-pw", "PASSWORD_2": "rec0ver-pw"}
    needed = shell | for_the_repro | for_the_run
    assert as_json("resume", "out", "--max-hangs", "99", env=needed).finding["smallest"]["dims"] == {"n": 3}
    so_far = calls()
    assert as_json("resume", "out", "--max-hangs", "99", env=needed).code == 1 and calls() == so_far
    assert files_with(*needed.values(), "$ecret") == []

    assert f"refused: {KEY} {TOKEN}" in run_by_hand("out/repro.py", **for_the_repro).stderr
    bare = run_by_hand("out/repro.py")
    assert bare.returncode == 125 and "set ACCESS_TOKEN" in bare.stderr


def test_a_secret_of_the_remote_side_alone_is_kept_out_too():
    launcher = write("launch.sh", 'export REMOTE_TOKEN=rem0te-only OTHER_SECRET=als0-remote; exec "$@"\n')
    fault = program('sys.exit(os.environ["REMOTE_TOKEN"] + " and " + os.environ["OTHER_SECRET"])')
    ran = as_json("run", *QUICK, "--launcher", f"sh {launcher}", "--keep", "REMOTE_TOKEN", "--", fault)
    assert ran.finding["message"] == "<secret> and <secret>" and files_with("rem0te-only", "als0-remote") == []


def test_a_launcher_that_fails_does_not_leave_its_secret_in_the_result():
    launcher = write("launch.sh", 'echo "denied: $2" >&2; exit 1\n')
    launchers = ("--launcher", f"sh {launcher} --token {KEY}", "--launcher", f"env A_TOKEN={TOKEN}")
    ran = as_json("versions", "--out", "out", *launchers, "--", "run", "--", "true")
    assert "denied: <secret>" in ran.json["targets"][0]["result"]["reason"] and files_with(KEY, TOKEN) == []


def test_the_raw_record_of_a_trace():
    body = """
        import os, sys, torch
        os.environ["LATE_TOKEN"] = "".join(reversed("elif-a-m0rf"))

        library = torch.library.Library("hub", "DEF")
        library.define("fetch(Tensor x, str key) -> Tensor")
        def refuse(x, key):
            raise OSError(f"refused {key} {os.environ['LATE_TOKEN']}")
        library.impl("fetch", refuse, "CPU")

        torch.ones(2, 2) @ torch.ones(2, 2)
        try:
            torch.ops.hub.fetch(torch.ones(1), sys.argv[2])
        except OSError:
            exec(compile("raise ValueError(os.environ['HF_TOKEN'])", sys.argv[2], "exec"))
    """
    command = [sys.executable, write("app.py", body), "--api-key", KEY]
    env = {"HF_TOKEN": TOKEN, "HIP_VISIBLE_DEVICES": UUID, "HSA_OVERRIDE_GFX_VERSION_3": "11.0.0"}
    ran = as_json("trace", "--out", "out", "--keep", "HF_TOKEN", "--", *command, env=env)
    assert ran.json["trace"]["message"] == "ValueError: <secret>" and TOKEN in ran.err
    assert ran.json["trace"]["caught"][0]["error"] == "OSError: refused <secret> <secret>"
    assert files_with(KEY, TOKEN, UUID, "fr0m-a-file") == []
    assert '"HSA_OVERRIDE_GFX_VERSION_3": "11.0.0"' in Path("out/trace/process.json").read_text()


def test_fix_prints_its_command_whole_and_keeps_it_out_of_the_folder():
    fault = program(f"""
        if sys.argv[3] != {PASSWORD!r} or os.environ.get("LICENSE_KEY") != {KEY!r}:
            os.abort()
    """)
    command = [sys.executable, str(fault), "1", "--password", PASSWORD, f"--token={TOKEN}"]
    ran = as_json("fix", *QUICK, "--format", "pytorch", "--flag", f"LICENSE_KEY={KEY}", "--", *command)
    line = ran.json["fix"]["command"]
    assert ran.code == 0 and line.endswith(shlex.join(command)) and files_with(KEY, TOKEN, "$ecret") == []
    assert subprocess.run(line, shell=True, capture_output=True).returncode == 0


def test_the_report_says_when_the_folder_holds_saved_inputs():
    write("out/result.json", to_json(Result(run="out")))
    assert "saved inputs" not in write_report("out")
    write("out/trace-2/inputs-7", "")
    assert "holds saved inputs" in write_report("out")


def test_the_repro_in_the_report_runs_from_the_home_folder(tmp_path):
    home = tmp_path / "alice"
    script = write(home / "b.sh", 'test "$1" != "$HOME/data:$HOME/more" -o -n "$FIX" || exit 7\n')
    command = ["sh", script, f"{home}/data:{home}/more", platform.node()]
    ran = as_json("run", *QUICK, "--flag", "FIX=1", "--", *command, env={"HOME": str(home)})
    report = Path("out/report.md").read_text()
    assert cures(ran.finding) == [{"FIX": "1"}] and "alice" not in report
    shown = re.search("```python\n(.*?)```", report, re.S)[1]
    assert repr(platform.node()) in shown and run_by_hand(write("shown.py", shown), HOME=str(home)).returncode == 7


def test_every_kind_of_literal_keeps_its_value_without_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    script = (
        "# from /home/zoë\nn = 'é'\nx = [n, f'/home/zoë/{n}', ('ls ' '/home/zoë'), r'/home/zoë', '/home/zoëlle']\n"
    )
    shown, before, after = without_home(script), {}, {}
    exec(script, before)
    exec(shown, after)
    assert before["x"] == after["x"] and shown.count("zoë") == 1


@pytest.mark.parametrize(
    ("host", "text", "shown"),
    [
        ("model", "the model in model.py, me@model, model:29500", "the model in model.py, me@HOST, HOST:29500"),
        ("test", "a test of test(x)", "a test of test(x)"),
        ("gfx1030", "no code for gfx1030", "no code for gfx1030"),
        ("llama", "on llama: llama.cpp, models/llama/x.py", "on HOST: llama.cpp, models/llama/x.py"),
        ("rig-07.lab.invalid", "rig-07 is rig-07.lab.invalid", "HOST is HOST"),
    ],
)
def test_the_hosts_name_goes_and_ordinary_words_stay(monkeypatch, host, text, shown):
    monkeypatch.setattr(platform, "node", lambda: host)
    assert without_identity(text) == shown


def test_a_login_is_sealed_and_a_user_and_group_are_not():
    words = Secrets({}).seal_words(["app", "--user", "bob:made-up-2", "-u", "1000:1000", "--user", "me:docker"])
    assert words == ["app", "--user", "<secret:USER>", "-u", "1000:1000", "--user", "me:docker"]


def test_a_secret_in_brackets_is_sealed():
    assert "made-up" not in Secrets({}).seal_text('api_key = (\n    "made-up-value"\n)', is_command=False)


def test_hiding_keeps_a_records_keys_numbers_and_encoded_text():
    record = {"kwargs": {"num_token": 40960000, "api_key": "plain"}, "args": ([KEY], None), "packed": Encoded(KEY)}
    assert Secrets({"A_TOKEN": KEY}).hide_in(record) == {
        "kwargs": {"num_token": 40960000, "api_key": "<secret>"},
        "args": [["<secret>"], None],
        "packed": KEY,
    }
