from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sourcing import letter_tokenizer

from dropserve import InputError
from dropserve.runtime.bundle.manifest import TensorSpec, TextPreprocessing
from dropserve.runtime.inputs.text import FIELDS, TOKENIZER, TextPreprocessor

LIMIT = 16


def preparer(tokenizer, length="sequence", **fields):
    inputs = [TensorSpec(name=name, dtype="int64", shape=("batch", length)) for name in FIELDS]
    record = TextPreprocessing(max_tokens=LIMIT, pad_id=0, **fields)
    files = {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode()}
    return TextPreprocessor(record, inputs, files)


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


texts = st.text("abcXYZé東 .,\n", min_size=1, max_size=40)
sides = st.sampled_from(["left", "right"])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(texts, min_size=1) | st.lists(st.tuples(texts, texts), min_size=1), sides, sides)
def test_a_batch_equals_that_of_transformers(items, padding_side, truncation_side):
    tokenizer = letter_tokenizer()
    tokenizer.padding_side, tokenizer.truncation_side = padding_side, truncation_side
    prepare = preparer(tokenizer, padding_side=padding_side, truncation_side=truncation_side)
    expected = tokenizer(items, padding=True, truncation=True, max_length=LIMIT)
    assert listed(prepare(items, truncate=True)) == dict(expected)


def test_a_list_is_a_batch_and_a_tuple_of_two_is_a_pair():
    prepare = preparer(letter_tokenizer())
    assert prepare(["a", "b"])["token_type_ids"].tolist() == [[0, 0, 0]] * 2
    assert prepare(("a", "b"))["token_type_ids"].tolist() == [[0, 0, 0, 1, 1]]
    assert listed(prepare([["a", "b"]])) == listed(prepare(("a", "b")))


def test_a_long_pair_is_cut_without_pairing_every_piece_of_its_overflow():
    encoding = preparer(letter_tokenizer())._cut(["a " * 2000, "b " * 2000], LIMIT)
    assert len(encoding) == LIMIT
    assert len(encoding.overflowing) < 50


def test_a_model_of_fixed_length_gets_that_length():
    mask = preparer(letter_tokenizer(), LIMIT)("a")["attention_mask"]
    assert mask.tolist() == [[1] * 3 + [0] * (LIMIT - 3)]


def test_truncation_saved_in_the_tokenizer_does_not_cut_text_silently():
    tokenizer = letter_tokenizer()
    tokenizer("a", truncation=True, padding="max_length", max_length=5)
    assert preparer(tokenizer)("abcdefg")["input_ids"].shape == (1, 9)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("a" * 15, "17 tokens, and the model takes 16"),
        ("a" * 1_000_001, "1,000,000 characters"),
        ("\ud800", "not valid Unicode"),
        (b"bytes", "not a string"),
        (["a", "b", "c"], "not a string"),
        (["a", None], "not a string"),
    ],
    ids=["long", "huge", "surrogate", "bytes", "triple", "half a pair"],
)
def test_bad_text_is_refused_by_its_place(item, message):
    with pytest.raises(InputError, match=f"Text 2 of 2.*{message}"):
        preparer(letter_tokenizer())(["a" * 14, item])


def test_threads_that_differ_in_truncation_do_not_disturb_each_other():
    prepare = preparer(letter_tokenizer())

    def outcome(truncate):
        try:
            return prepare("a" * 30, truncate=truncate)["input_ids"].shape
        except InputError:
            return "refused"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(outcome, [True, False] * 200)) == [(1, LIMIT), "refused"] * 200
