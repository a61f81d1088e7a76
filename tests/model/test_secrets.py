import shlex

import pytest

from mltop.model.secrets import mask_command, mask_variable


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("--token abc --lr 1", "--token *** --lr 1"),
        ("--hf_token=abc", "--hf_token=***"),
        ("--API-KEY abc", "--API-KEY ***"),
        ("--wandbApiKey abc", "--wandbApiKey ***"),
        ("'--password=two words'", "--password=***"),
        (
            "--api-keys abc --hf-tokens def --pwd ghi --secrets=jkl",
            "--api-keys *** --hf-tokens *** --pwd *** --secrets=***",
        ),
        ("db.password=abc", "db.password=***"),
        ("--aws-secret-access-key abc", "--aws-secret-access-key ***"),
        ("postgres://ada:p@ss@db/runs", "postgres://ada:***@db/runs"),
        ("'https://store/x?sig=abc&v=2'", "https://store/x?sig=***&v=2"),
        ("""'{"api_key": "a b", "n": 1}'""", '{"api_key": ***, "n": 1}'),
        ("-c 'env HF_TOKEN=abc python x.py --secret def'", "-c env HF_TOKEN=*** python x.py --secret ***"),
        ("-H 'Authorization: Bearer abcdefgh1234'", "-H Authorization: Bearer ***"),
        ("login hf_" + "a" * 34, "login ***"),
    ],
)
def test_secrets_are_masked(command, masked):
    assert " ".join(mask_command(shlex.split(command))) == masked


@pytest.mark.parametrize(
    "command",
    [
        "--max-tokens 512 --tokenizer gpt2 --pad_token <pad> --eos-token=x",
        "--max_new_token 5 --num_token 4 --context_key ctx --input-keys a,b",
        "--label-key y --keyframes 3 --author ada --passes 2",
        "--token-file /run/token --use-auth-token --verbose",
        "s3://bucket/key http://host:8080/a@b /data/sk-learn",
    ],
)
def test_everyday_options_are_left_alone(command):
    assert " ".join(mask_command(command.split())) == command


def test_variables_are_masked_by_name_and_by_content():
    assert mask_variable("WANDB_API_KEY", "abc") == mask_variable("PGPASSWORD", "abc") == "***"
    assert mask_variable("https_proxy", "http://ada:abc@proxy:3128") == "http://ada:***@proxy:3128"
    assert (mask_variable("PWD", "/home"), mask_variable("TOKENIZERS_PARALLELISM", "false")) == ("/home", "false")
