"""A transformer's encoding gives what scikit-learn gives, and refuses what it refuses."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import preprocessing as sk
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from tabular import dense, homes, records, usual_transformer

from dropserve import ExportError, InputError
from dropserve.export.interface.encoding.proof import plain_encoder
from dropserve.export.interface.encoding.table import read_table
from dropserve.runtime.bundle.manifest import TableEncoding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAIN, NEW = homes(200), homes(300, seed=1)
NUMBERS, WORDS = ["area", "listed", "rooms"], ["city", "zone", "grade"]


def encoder_of(transformer, example=None):
    stored = read_table(transformer, example, [], None).encoding.model_dump_json()
    encoder = plain_encoder(TableEncoding.model_validate_json(stored))
    return lambda table: encoder(table)[""]


def on(columns, *steps, **options):
    return make_column_transformer((make_pipeline(*steps), columns), **options)


def assert_same(encode, transformer, table):
    expected = dense(transformer.transform(table))
    np.testing.assert_allclose(encode(table), expected, rtol=1e-6, atol=1e-7)


TRANSFORMERS = {
    "usual": usual_transformer(),
    "sparse, then scaled": make_pipeline(
        usual_transformer().set_params(sparse_threshold=1), sk.StandardScaler(with_mean=False)
    ),
    "scaled and clipped as a whole": make_pipeline(
        usual_transformer().set_params(sparse_threshold=0), sk.MinMaxScaler((-1, 1), clip=True)
    ),
    "gaps left in": on(NUMBERS, sk.RobustScaler(), sk.MaxAbsScaler()),
    "yeo-johnson": on(NUMBERS, sk.StandardScaler(), sk.PowerTransformer(), SimpleImputer()),
    "box-cox": on(["area", "rooms"], SimpleImputer(), sk.PowerTransformer("box-cox")),
    "uniform": on(NUMBERS, sk.QuantileTransformer(n_quantiles=50)),
    "normal": on(NUMBERS, sk.QuantileTransformer(n_quantiles=50, output_distribution="normal")),
    "quantiles of scaled ties": on(
        NUMBERS, sk.StandardScaler(), sk.MinMaxScaler(), sk.QuantileTransformer(n_quantiles=50)
    ),
    "a marker": on(["rooms"], SimpleImputer(missing_values=1, add_indicator=True)),
    "a marker in text": on(
        ["zone"], SimpleImputer(missing_values="NA", strategy="most_frequent"), sk.OneHotEncoder()
    ),
    "encoded indicators": on(
        WORDS, SimpleImputer(strategy="constant", add_indicator=True), sk.OneHotEncoder()
    ),
    "imputed after encoding": on(WORDS, sk.OrdinalEncoder(), SimpleImputer(add_indicator=True)),
    "encoded twice": on(WORDS, sk.OrdinalEncoder(), sk.OneHotEncoder(drop="first")),
    "mixed types": on(
        ["city", "rooms", "garden"], SimpleImputer(strategy="most_frequent"), sk.OneHotEncoder()
    ),
    "a union": on(NUMBERS, make_union(SimpleImputer(), MissingIndicator()), "passthrough"),
    "selectors, positions and the rest": ColumnTransformer(
        [
            ("id", "drop", [0]),
            ("floats", SimpleImputer(), make_column_selector(dtype_include=float)),
            ("slice", sk.OneHotEncoder(), slice(4, 6)),
            ("mask", sk.OrdinalEncoder(), [name in ("grade", "city") for name in TRAIN]),
            ("none", PCA(), []),
        ],
        remainder="passthrough",
        transformer_weights={"slice": 0.5},
    ),
    "nested, with frames between": make_pipeline(
        make_column_transformer(
            (SimpleImputer(strategy="most_frequent"), WORDS),
            ("passthrough", NUMBERS),
            verbose_feature_names_out=False,
        ),
        make_column_transformer(
            (on(["city"], sk.OneHotEncoder(sparse_output=False)), ["zone", "city"]),
            (SimpleImputer(), ["area"]),
        ),
    ).set_output(transform="pandas"),
    "text imputed, then dropped": make_pipeline(
        SimpleImputer(strategy="most_frequent"), on([1, 3], sk.StandardScaler())
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_new_rows_are_encoded_as_scikit_learn_encodes_them(name):
    transformer = TRANSFORMERS[name].fit(TRAIN)
    assert_same(encoder_of(transformer, TRAIN), transformer, NEW)


CELLS = st.sampled_from(["a", "a", "a", "b", "b", "c", "d", np.nan])
RARITY = {"min_frequency": st.sampled_from([None, 3]), "max_categories": st.sampled_from([None, 2])}
ENCODERS = st.one_of(
    st.builds(
        sk.OneHotEncoder,
        drop=st.sampled_from([None, "first", "if_binary"]),
        handle_unknown=st.sampled_from(["error", "ignore", "infrequent_if_exist", "warn"]),
        **RARITY,
    ),
    st.builds(sk.OrdinalEncoder, encoded_missing_value=st.sampled_from([np.nan, -2]), **RARITY),
    st.builds(
        sk.OrdinalEncoder,
        handle_unknown=st.just("use_encoded_value"),
        unknown_value=st.sampled_from([np.nan, -1]),
        **RARITY,
    ),
)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(ENCODERS, st.lists(CELLS, min_size=4, max_size=14), st.booleans())
def test_any_encoder_treats_each_value_as_scikit_learn_does(encoder, cells, numeric):
    def column(values):
        if numeric:
            return np.array([[ord(v) if isinstance(v, str) else v] for v in values], float)
        return np.array(values, object)[:, None]

    encode = encoder_of(encoder.fit(column([*"aaabbb", *cells])))
    for value in (*"abcdz", np.nan):
        try:
            encoder.transform(column([value]))
        except ValueError:
            with pytest.raises(InputError, match=r"unknown category|has no value"):
                encode(column([value]))
        else:
            assert_same(encode, encoder, column([value]))


@pytest.fixture(scope="module")
def usual():
    transformer = usual_transformer().fit(TRAIN)
    return transformer, encoder_of(transformer)


@pytest.mark.parametrize("count", [1, 12, 20_000])
def test_every_form_of_a_table_gives_the_same_features(usual, count):
    transformer, encode = usual
    frame = homes(count, seed=2)
    frame.loc[::5, "city"] = "Paris"
    coded = frame.astype({"city": "category", "rooms": "category"})
    arrow = pa.Table.from_pandas(coded)
    forms = [
        frame.iloc[:, :0:-1],
        coded,
        frame.convert_dtypes(),
        frame.astype(object),
        frame.to_numpy(),
        frame.to_numpy().tolist(),
        frame.to_dict("list"),
        frame.to_dict("series"),
        frame.to_dict("records"),
        records(frame),
        pa.Table.from_pandas(frame),
        pa.concat_tables([arrow[:1], arrow[1:]]),
        *([records(frame)[0], frame.iloc[0]] if count == 1 else []),
    ]
    expected = dense(transformer.transform(frame))
    for form in forms:
        np.testing.assert_allclose(encode(form), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"grade": "top"},
            "'grade' in row 2 of 2 holds the unknown category 'top'. It knows 'low'",
        ),
        ({"grade": None}, "'grade' in row 2 of 2 has no value"),
        ({"rooms": 9}, "unknown category 9"),
        ({"rooms": "2"}, "holds '2', and its categories are numbers"),
        ({"city": 3}, "holds 3, and its categories are text"),
        ({"city": ["Oslo"]}, "its categories are text"),
        ({"zone": 1}, "may be '01' or '1' or '1.0'"),
        ({"area": "80"}, "holds '80', which is not a number"),
        ({"area": np.inf}, "'area' in row 2 of 2 holds inf"),
        ({"area": 10**400}, "too large"),
    ],
)
def test_a_bad_cell_is_refused_by_its_column_and_row(usual, change, message):
    good = records(TRAIN)[0]
    with pytest.raises(InputError, match=message):
        usual[1]([good, good | change])


def test_a_key_that_is_left_out_is_not_taken_for_a_missing_value(usual):
    good = records(TRAIN)[0]
    misspelt = {key.replace("area", "aera"): value for key, value in good.items()}
    for form in ([good, misspelt], misspelt, pd.DataFrame([misspelt])):
        with pytest.raises(InputError, match="lacks the model's columns: area"):
            usual[1](form)


def test_numbers_and_booleans_find_the_text_that_they_were_made_for_training():
    frame = TRAIN[["rooms", "garden"]]
    encoder = sk.OneHotEncoder(handle_unknown="ignore").fit(frame.astype(str))
    expected = dense(encoder.transform(frame.astype(str)))
    np.testing.assert_array_equal(encoder_of(encoder)(frame), expected)


def test_a_category_that_was_a_float32_is_found_as_it_is_written():
    encoder = sk.OneHotEncoder(handle_unknown="ignore").fit(np.float32([[0.1], [0.2], [1]]))
    found = encoder_of(encoder)([[0.2], [0.3], [1 + 1e-9]])
    np.testing.assert_array_equal(found, [[0, 1, 0], [0, 0, 0], [0, 0, 0]])


def test_a_gap_is_none_where_it_was_none_in_training():
    frame = pd.DataFrame(
        {"pets": [True, False, None, True], "cat": ["a", None, "b", "b"]}, dtype=object
    )
    transformer = make_pipeline(SimpleImputer(strategy="most_frequent"), sk.OneHotEncoder()).fit(
        frame
    )
    assert_same(encoder_of(transformer, frame), transformer, frame)


def test_a_column_that_was_empty_in_training_is_not_asked_for():
    frame = TRAIN[NUMBERS].assign(listed=np.nan)
    imputer = SimpleImputer().fit(frame)
    np.testing.assert_allclose(
        encoder_of(imputer)(frame[["area", "rooms"]]), imputer.transform(frame)
    )


class Doubling(sk.StandardScaler):
    def transform(self, X):
        return 2 * super().transform(X)


@pytest.mark.parametrize(
    ("transformer", "message"),
    [
        (on(["rooms"], PCA()), r"step PCA \(pipeline/pca\)"),
        (on(["area"], KNNImputer()), "step KNNImputer"),
        (on(["rooms"], sk.FunctionTransformer(np.log1p)), "step FunctionTransformer"),
        (on(["rooms"], Doubling()), "step Doubling"),
        (make_pipeline(usual_transformer(), Ridge()), r"step Ridge.*pipeline\[:-1\]"),
        (on(["rooms"], sk.StandardScaler(), sk.OneHotEncoder()), "scaled numbers"),
        (on(["city"], SimpleImputer(strategy="most_frequent")), "'city' holds text"),
    ],
)
def test_another_step_is_refused_by_name(transformer, message):
    with pytest.raises(ExportError, match=message):
        encoder_of(transformer.fit(TRAIN, TRAIN["rooms"]))


@pytest.mark.parametrize("transformer", [usual_transformer(), make_pipeline(sk.StandardScaler())])
def test_an_unfitted_transformer_is_refused(transformer):
    with pytest.raises(ExportError, match="not fitted"):
        encoder_of(transformer)


def test_a_transformer_that_does_other_than_it_says_is_caught():
    scaler = sk.StandardScaler().fit(TRAIN[NUMBERS])
    scaler.transform = lambda table, honest=scaler.transform: honest(table).clip(-10, 10)
    with pytest.raises(ExportError, match="cannot be reproduced"):
        encoder_of(scaler)
