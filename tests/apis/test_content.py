"""Texts and media in one message: reading, changing, converting and comparing them."""

import json
import wave
from base64 import b64decode
from io import BytesIO

import pytest

from loadchaos import apis
from loadchaos.apis import parts
from loadchaos.apis.meaning import conversation_of
from loadchaos.apis.request import Part, Request, Turn, user
from loadchaos.checks.reply.control_trials import uncached
from loadchaos.data.exchange import Call
from loadchaos.data.op import Op
from loadchaos.gateway.request import differences
from loadchaos.shrink.anonymize import without_prompts

PNG, PDF = "data:image/png;base64,SECRET1", "data:application/pdf;base64,SECRET2"
LINK, FILM = "https://example.com/SECRET3.jpg", "data:video/mp4;base64,SECRET4"
MIXED = (
    Part("image", PNG),
    Part("text", "Compare this"),
    Part("image", LINK),
    Part("text", "with that."),
    Part("file", PDF, name="SECRET5.pdf"),
    Part("audio", "data:audio/wav;base64,SECRET6"),
    Part("video", FILM),
)
SOUND_AND_FILM = [
    {"type": "input_audio", "input_audio": {"data": "SECRET6", "format": "wav"}},
    {"type": "video_url", "video_url": {"url": FILM}},
]
BLOCKS = {
    "chat": [
        {"type": "image_url", "image_url": {"url": PNG}},
        {"type": "text", "text": "Compare this"},
        {"type": "image_url", "image_url": {"url": LINK}},
        {"type": "text", "text": "with that."},
        {"type": "file", "file": {"filename": "SECRET5.pdf", "file_data": PDF}},
        *SOUND_AND_FILM,
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "SECRET1"}},
        {"type": "text", "text": "Compare this"},
        {"type": "image", "source": {"type": "url", "url": LINK}},
        {"type": "text", "text": "with that."},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "SECRET2"},
            "title": "SECRET5.pdf",
        },
        *SOUND_AND_FILM,
    ],
    "responses": [
        {"type": "input_image", "image_url": PNG, "detail": "auto"},
        {"type": "input_text", "text": "Compare this"},
        {"type": "input_image", "image_url": LINK, "detail": "auto"},
        {"type": "input_text", "text": "with that."},
        {"type": "input_file", "filename": "SECRET5.pdf", "file_data": PDF},
        *SOUND_AND_FILM,
    ],
}
ODD = [7, None, {"type": ["x"]}, {"type": "hologram", "beam": 1}, {"type": "image_url", "image_url": 3}, {"text": 5}]
each_api = pytest.mark.parametrize("api", BLOCKS)


def holding(api, blocks):
    return Op({apis.APIS[api].input_field: [{"role": "user", "content": blocks}]}, api=api)


def blocks_of(op):
    return op.body[apis.APIS[op.api].input_field][-1]["content"]


@each_api
def test_parts_are_written_in_the_form_of_the_api_and_read_back(api):
    op = apis.encode(Request(turns=[Turn("user", MIXED)]), api)
    assert blocks_of(op) == BLOCKS[api]
    (turn,) = apis.turns_of(op)
    assert [(part.kind, part.value, part.name) for part in turn.parts] == [
        (part.kind, part.value, part.name) for part in MIXED
    ]


@each_api
def test_a_chat_body_is_converted_with_all_its_parts_in_order(api):
    op = apis.converted(holding("chat", [*BLOCKS["chat"], ODD[3]]), api)
    assert blocks_of(op) == [*BLOCKS[api], ODD[3]]


def test_an_uploaded_file_and_an_images_detail_are_converted():
    blocks = [
        {"type": "file", "file": {"file_id": "f1"}},
        {"type": "image_url", "image_url": {"url": LINK, "detail": "low"}},
    ]
    assert blocks_of(apis.converted(holding("chat", blocks), "responses")) == [
        {"type": "input_file", "file_id": "f1"},
        {"type": "input_image", "image_url": LINK, "detail": "low"},
    ]


def test_the_texts_of_a_list_reach_a_completions_prompt():
    op, turns = apis.taken_to(holding("chat", BLOCKS["chat"]).body, "completions")
    assert apis.changed(op, Request(turns=turns)).body == {"prompt": "Compare this\nwith that.\n"}


@each_api
def test_changing_the_texts_leaves_all_else_as_the_user_wrote_it(api):
    blocks = [block | {"cache_control": {"type": "ephemeral"}} for block in BLOCKS[api]] + ODD
    op = holding(api, blocks)
    assert json.dumps(apis.map_texts(op, str).body) == json.dumps(op.body)
    expected = list(blocks)
    expected[1], expected[3] = blocks[1] | {"text": "COMPARE THIS"}, blocks[3] | {"text": "WITH THAT."}
    assert blocks_of(apis.map_texts(op, str.upper)) == expected


@each_api
def test_an_uncached_prompt_differs_before_its_first_picture(api):
    number, *rest = blocks_of(uncached(holding(api, BLOCKS[api])))
    assert (number["text"].rstrip(". ").isdigit(), rest) == (True, BLOCKS[api])
    first, *rest = blocks_of(uncached(holding(api, BLOCKS[api][1:])))
    assert (first["text"].endswith(". Compare this"), rest) == (True, BLOCKS[api][2:])


@each_api
def test_the_shrinker_may_drop_any_part_but_the_last(api):
    found = parts.content_parts(holding(api, BLOCKS[api]))
    assert found.keeping(found.items[2:4]) == holding(api, BLOCKS[api][2:4]).body
    assert found.keeping([]) is None


@each_api
def test_redacting_replaces_all_media_and_keeps_the_order(api):
    op = without_prompts(holding(api, [*BLOCKS[api], {"image_url": LINK}]))
    assert "SECRET" not in json.dumps(op.body)
    (turn,) = apis.turns_of(op)
    assert [part.kind for part in turn.parts] == ["image", "text", "image", "text", "text", "audio", "text", "image"]
    with wave.open(BytesIO(b64decode(turn.parts[5].value.partition(",")[2]))) as clip:
        assert clip.getnframes() > 0


def test_redacting_leaves_a_property_that_is_named_like_media():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"image_url": {}}}}}
    assert without_prompts(Op({"messages": [], "tools": [tool]})).body["tools"] == [tool]


@each_api
def test_a_gateway_must_carry_every_picture_in_its_place(api):
    def titles(upstream_blocks):
        return [symptom.title for symptom in differences(holding(api, BLOCKS[api]), holding("chat", upstream_blocks))]

    blocks = BLOCKS["chat"]
    assert titles(blocks) == []
    assert titles(blocks[:2] + blocks[3:]) == ["The gateway drops or changes an image (user)"]
    assert titles([blocks[0], blocks[2], blocks[1], *blocks[3:]]) == ["The gateway drops or changes an image (user)"]
    assert titles(blocks[:-1]) == ["The gateway drops or changes a video (user)"]


@each_api
def test_a_picture_in_a_result_means_the_same_as_one_after_the_results(api):
    calls = Turn("assistant", "", (Call("a", "f", "{}"), Call("b", "f", "{}")))
    second, picture = Turn("tool", "two", result_of="b"), Part("image", PNG)
    inside = [calls, Turn("tool", (Part("text", "one"), picture), result_of="a"), second]
    after = [calls, Turn("tool", "one", result_of="a"), second, user("", picture)]
    meant = conversation_of(apis.encode(Request(turns=inside), api))
    assert (meant[-1].value, meant) == (PNG, conversation_of(apis.encode(Request(turns=after))))
