import json

import pytest

from loadchaos.apis.errors import read_refusal


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        ({"code": "invalid_prompt"}, 0, 400),
        ({"type": "invalid_request_error"}, 0, 400),
        ({"type": "invalid_request_error", "code": 500}, 0, 500),
        ({"type": "invalid_request_error"}, 404, 404),
        ({"code": "server_error"}, 0, 500),
        ({"type": "api_error"}, 0, 500),
        ({"type": "api_error"}, 400, 400),
        ({"code": "unheard_of"}, 0, 0),
        ({"type": ["api_error"]}, 0, 0),
    ],
)
def test_a_name_stands_for_a_status_only_where_no_status_is_given(error, status, code):
    assert read_refusal(json.dumps({"error": error | {"message": "No."}}).encode(), status).code == code
