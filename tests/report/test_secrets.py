"""What is saved holds no secret, and everything else stays whole."""

import dataclasses
import json
import random
import shlex
import string
import sys

import pytest
from IPython.lib.pretty import pretty

from samples import FINDING, HEADROOM, REPORT, SCAN
from tensorsan._render import plain_text
from tensorsan._render.html import html_page
from tensorsan._report import Frame, Note, Report, StoredTensor, Unchecked
from tensorsan._report.redaction import Redactor, redacted

COMMIT = "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"
BODY = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3h"
# Each secret stands between « and ». They are put together here, so that no scanner takes this file for a leak.
PROSE = [
    "train.py --hf-token «hf_CLISECRET» --lr 3e-4",
    "train.py --token=«abc» --password «123456» --db-pass «x» -apiKey «k1» --client_secret «s» --wandb-key «k»",
    f"train.py --key «{COMMIT}» --revision {COMMIT}",
    "train.py +logger.api_key=«abc» model.lr=1 PGPASSWORD=«p» AWS_SECRET_ACCESS_KEY=«a/b+c» HF_TOKEN=«x»",
    "train.py --password «'two words'» '--secret=«a b$»' --next",
    "sh -c 'python train.py --token «abc»'",
    """train.py --config '{"api_key": "«abc»", "max_tokens": 5}'""",
    "the process `python -I train.py --auth-token «abc»`",
    "Command '['curl', '--password', '«abc»', '-v']' returned non-zero exit status 1",
    f"train.py «hf_{BODY}» «sk-proj-{BODY}» «ghp_{BODY}» «AKIA{'A1' * 8}» «eyJ{BODY}.{BODY}.{BODY}» «{BODY}»",
    f"wandb login «{COMMIT}»; docker login -u me -p «abc»; curl -u me:«abc» host",
    "curl -H 'Authorization: Bearer «abc»' -H 'X-Api-Key: «abc12345»'",
    "postgres://me:«p@ss»@db:5432/runs and redis://:«a/b»@cache and https://«abc»@github.com/me/x.git",
    "403 for url: https://host/w.pt?X-Amz-Credential=«a%2Fb»&X-Amz-Expires=60&X-Amz-Signature=«0f3a».",
    "https:/me:«abc»@host/w.pt?sv=1&sig=«a%3D»: no such file",
    "smtp://me@corp.com:«abc»@mail/x --proxy me:«abc»@proxy:8080 --dsn me:«abc»@tcp(db)/runs; mysql -u me -p«abc»",
    """train.py --db 'postgres://me:«a'"'"'b»@db/runs' https://api.telegram.org/«bot1:abc/send»""",
    "train.py --pw «abc» --jwt «abc» --api-keys «abc» --opts WANDB.API_KEY «0a1b2c3d» db_password «hunter22» LR 1",
    "posted to https://hooks.slack.com/services/«T0/B0/xyz»",
    "ValueError: bad password: «hunter» for Config(user='me', api_key='«a b»', seed=1)",
    "«-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----» was refused",
]
PYTHON = [
    'model = load("gpt2", token="«abc»", max_tokens=5)',
    'os.environ["HF_TOKEN"] = "«abc»"; os.getenv("DB_PASSWORD", "«abc»")',
    "api_key: str = '«a\\'b»'",
    f'wandb.login(key="«{COMMIT}»"); login("«{COMMIT}»")',
    'get(url, auth=("me", "«abc»"), headers={"Authorization": "«Token abc»"})',
    'os.system("train --token «abc»")  # password: «hunter2»',
]
HARMLESS_PROSE = [
    "train.py --max-tokens 5 --tokenizer gpt2 --max_new_token 5 --token 7 --pad-token PAD --eos-token '</s>'",
    "train.py --use-auth-token --lr 1 --token-file token.txt --private-key ~/.ssh/id_rsa --use_auth_token=True",
    "train.py --key input_ids --sort-key val_loss_epoch_mean --author me --forward-pass fused --token $HF_TOKEN",
    f"train.py --revision {COMMIT} {COMMIT} --run-id 123e4567-e89b-12d3-a456-426614174000 --monkey see",
    f"/home/me/.cache/hub/models--t5/snapshots/{COMMIT}/model.safetensors /tmp/tmpa8Xk2_9Q/secret/token.pt",
    "hf://google-t5/t5-small@refs/pr/1 ssh://git@host/x https://host:8080/a@b?page=2&tokens=5 abfss://data@account",
    "batch['token'] holds NaN; unexpected token: expected a name; KeyError: 'key'; Basic indexing",
    "ssh://git@host:org/repo.git@v1 image:tag@sha256:12ab34 mysql -p db; HF_TOKEN is unset; my_secret.py run_0001.yaml",
    "hf_hub_download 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 sk-learn-baseline-experiment-two",
    "Wav2Vec2ForPreTrainingOutput Qwen2VLForConditionalGeneration T5LayerSelfAttentionBackward0",
    "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEE StatefulPartitionedCall/Conv2D/BiasAdd",
]
HARMLESS_PYTHON = [
    "out = model(token=token, key=key, password=args.password) / token_count",
    'scores = batch["token"] @ params["key"].T if token == "cat" else -token + 1',
    'load(token=os.environ["HF_TOKEN"], pad_token="[PAD]", headers={"Authorization": f"Bearer {token}"})',
]
NAMES = ["embed_tokens.weight", "attention.self.key.bias", "token:0", "secret=1/password.weight", BODY, COMMIT]


def filled(marked):
    return marked.replace("«", "").replace("»", "")


def blanked(marked):
    return "REDACTED".join(marked.replace("»", "«").split("«")[::2])


@pytest.mark.parametrize("marked", PROSE + HARMLESS_PROSE)
def test_commands_and_messages(marked):
    assert Redactor().text(filled(marked)) == blanked(marked) == Redactor().text(blanked(marked))


@pytest.mark.parametrize("marked", PYTHON + HARMLESS_PYTHON)
def test_source_lines(marked):
    assert redacted(Frame("train.py", 1, source=filled(marked))).source == blanked(marked)


def test_a_password_of_any_characters_leaves_a_command_that_still_parses():
    chance = random.Random(0)
    for _ in range(300):
        password = "".join(["Z", *chance.choices(string.punctuation + " aZ9é", k=chance.randrange(12)), "Z"])
        for words in (["--password", password], [f"--password={password}"], [f"DB_PASSWORD={password}"]):
            command = Redactor().text(shlex.join(["train.py", *words, "--name", "it's"]))
            assert shlex.split(command) == [
                "train.py",
                *(w.replace(password, "REDACTED") for w in words),
                "--name",
                "it's",
            ]


def with_text(value, text):
    """The text in place of every string, in fields that are added later too."""
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: with_text(item, text) for name, item in vars(value).items()})
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    return text if isinstance(value, str) else value


@pytest.mark.parametrize("report", [REPORT, SCAN, HEADROOM], ids=["run", "scan", "headroom"])
def test_no_field_is_forgotten_and_a_harmless_report_is_untouched(report):
    assert redacted(report) is report
    leaky, wanted = (with_text(report, f"https://me:{password}@host") for password in ("SECRET", "REDACTED"))
    assert json.loads(leaky.to_json()) == json.loads(wanted.to_json())


def test_all_that_is_saved_is_redacted_and_the_terminal_is_not():
    report = Report(findings=(dataclasses.replace(FINDING, rerun="tensorsan run train.py --token SECRET"),))
    for saved in (report.to_json(), html_page(report), report._repr_html_(), pretty(report)):
        assert "SECRET" not in saved and "--token REDACTED" in saved
    assert "--token SECRET" in plain_text(report)


def test_a_secret_of_the_environment_or_the_command_line_is_known_without_its_name(monkeypatch):
    variables = {"WANDB_API_KEY": COMMIT, "DB_URL": "mysql://me:in-a-url1@db", "DB_PASSWORD": "overflow"}
    variables |= {"PWD": "/home/me/project", "TOKENIZERS_PARALLELISM": "disabled", "SSH_AUTH_SOCK": "/tmp/agent.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "it's mine", "--secret=second1", "--model", "t5-small"])
    marked = f"«{COMMIT}» «in-a-url1» «it's mine» «second1» «overflow» /home/me/project disabled /tmp/agent.1 t5-small"
    finding = dataclasses.replace(FINDING, cause="overflow")
    saved = Report.from_json(Report(findings=(finding,), warnings=(Note(filled(marked)),)).to_json())
    assert (saved.warnings[0].what, saved.findings[0].cause) == (blanked(marked), "overflow")


def test_the_working_folder_is_no_password(tmp_path, monkeypatch):
    (folder := tmp_path / "My Drive").mkdir()
    monkeypatch.setenv("PWD", str(folder))
    frame = Frame(f"{folder}/train.py", 1)
    assert redacted(frame) == frame


def test_a_scan_keeps_its_names_and_loses_its_signature():
    def scan(signature):
        rows = tuple(StoredTensor(f"s3://b/w.pt?Signature={signature}", name, "float32", (1,)) for name in NAMES * 20)
        return Report(tensors=rows, unchecked=(Unchecked(f"https://host/w.pt?sig={signature}", "no such file"),))

    assert Report.from_json(scan("abc").to_json()) == scan("REDACTED")
