from base64 import b64encode

import pytest

from loadchaos.data.address import parse_address


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/completions", "/v1/models"])
@pytest.mark.parametrize("root", ["http://llm:8000", "https://llm/v1/team", "http://[::1]:80/v10"])
def test_every_ending_gives_one_root(root, ending):
    assert parse_address(root + ending).url("/health") == f"{root}/health"


def test_the_scheme_may_be_left_out_and_a_query_is_kept():
    assert parse_address(" llm:8000/v1?a=http://b ").url("/v1/models") == "http://llm:8000/v1/models?a=http://b"


@pytest.mark.parametrize(("written", "meant"), [("me:p%40ss", b"me:p@ss"), ("token", b"token:")])
def test_credentials_move_to_a_header(written, meant):
    address = parse_address(f"http://{written}@llm")
    assert (address.root, address.authorization) == ("http://llm", f"Basic {b64encode(meant).decode()}")


@pytest.mark.parametrize("host", ["llm:port", "llm:99999", "::1:80", "", "l lm", "a..b", "[::1", "a\\b"])
def test_a_bad_url_is_refused_without_being_repeated(host):
    with pytest.raises(ValueError) as refusal:
        parse_address(f"http://me:hunter22@{host}")
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize("api_path", ["/v1beta/openai", "v1beta/openai/"])
@pytest.mark.parametrize("ending", ["", "/", "/v1beta/openai/", "/v1beta/openai/chat/completions"])
def test_an_api_path_takes_the_place_of_v1(ending, api_path):
    address = parse_address(f"https://llm{ending}", api_path)
    assert address.url("/v1/models") == "https://llm/v1beta/openai/models"
    assert address.url("/version") == "https://llm/version"


def test_an_api_may_have_no_path_of_its_own():
    assert parse_address("llm/team", "/").url("/v1/chat/completions") == "http://llm/team/chat/completions"
