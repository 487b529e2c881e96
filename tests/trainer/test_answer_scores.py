import pytest

from trainmaster_trainer.evaluation.answer_scores import measure_answers

CALLS = {
    "qwen": '<tool_call>\n{"name": "NAME", "arguments": {"city": "CITY", "days": 2}}\n</tool_call>',
    "llama": '{"name": "NAME", "parameters": {"city": "CITY", "days": 2}}',
    "mistral": '[TOOL_CALLS]NAME[ARGS]{"city": "CITY", "days": 2}',
    "gpt-oss": ' to=functions.NAME<|channel|>commentary json<|message|>{"city": "CITY", "days": 2}',
    "deepseek": '<\uff5ctool\u2581calls\u2581begin\uff5c>function<sep>NAME\n```json\n{"city": "CITY"}\n```',
    "qwen3.5": "<tool_call>\n<function=NAME>\n<parameter=city>\nCITY\n</parameter>\n</function>\n</tool_call>",
    "gemma": '<|tool_call>call:NAME{city:<|"|>CITY<|"|>}<tool_call|>',
}


def score_answers(*arguments):
    return measure_answers(*arguments).scores


@pytest.mark.parametrize(
    ("metric", "answer", "right", "score"),
    [
        ("exactMatch", "In  Oslo.", ["Lima", "in oslo"], 100),
        ("exactMatch", "x=3, y = 4", ["x = 3 y=4."], 100),
        ("f1", "\u6771\u4eac\u3002", ["\u4eac\u90fd"], 50),
        ("exactMatch", "in Oslo", ["Oslo"], 0),
        ("exactMatch", "<think>Lima?</think> Oslo", ["<think>Hm.</think>Oslo"], 100),
        ("f1", "in Oslo, Norway", ["Oslo"], 50),
        ("f1", "", ["Oslo"], 0),
        ("rougeL", "a b c d", ["a c d b"], 75),
        ("rougeL", "\u041e\u0441\u043b\u043e \u6771\u4eac", ["\u043e\u0441\u043b\u043e \u4eac\u90fd"], 200 / 3),
        ("rougeL", "", ["a"], 0),
        ("validJson", '{"a": [1]}', [""], 100),
        ("validJson", '{"a": NaN}', [""], 0),
        ("validJson", "[" * 100_000, [""], 0),
        (
            "toolCall",
            'Sure. <tool_call>{"arguments": {"days":2,"city":"CITY"}, "name": "NAME"}</tool_call>',
            [CALLS["qwen"]],
            100,
        ),
        ("toolCall", CALLS["qwen"] * 2, [CALLS["qwen"]], 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_scores(metric, answer, right, score):
    assert score_answers([metric], [answer], [right]) == {metric: pytest.approx(score, abs=1e-3)}


@pytest.mark.parametrize(
    ("answer", "right"),
    [("5", "-5"), ("15", "1.5"), ("5", ".5"), ("12", "1/2"), ("C#", "C++"), (".", "A"), ("", "A"), ("<", ">")],
)
def test_signs_points_operators_and_the_letter_a_count(answer, right):
    metrics = ["exactMatch", "f1", "rougeL"]
    assert score_answers(metrics, [answer], [[right]]) == dict.fromkeys(metrics, 0)
    assert score_answers(metrics, [right], [[right]]) == dict.fromkeys(metrics, 100)


def test_squads_rule_is_for_squads_rows():
    scores = [score_answers(["exactMatch"], ["The 'Oslo'"], [["oslo"]], is_squad) for is_squad in (True, False)]
    assert scores == [{"exactMatch": 100}, {"exactMatch": 0}]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_is_right_with_its_name_and_its_arguments_in_any_templates_form(call):
    answers = [call, call.replace("NAME", "other"), call.replace("CITY", "Lima"), "I cannot.", "Fine."]
    assert score_answers(["toolCall"], answers, [[call]] * 4 + [["No call is expected."]]) == {
        "toolCall": 25,
        "undueCalls": 0,
    }
