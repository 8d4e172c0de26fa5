"""Small saved models and pictures, for the tests of sources and of preprocessing."""

import io
import string

import numpy as np
from PIL import Image

from dropserve.export.sources import Request, load_source
from dropserve.runtime.bundle.manifest import Manifest
from dropserve.runtime.inputs.preprocessing import preprocessor


def load(source, **options):
    return load_source(Request(str(source), **options))


def preprocessor_of(source):
    """The preprocessor of a source, as a reader of its bundle's manifest gets it."""
    manifest = Manifest(inputs=source.inputs, outputs=(), preprocessing=source.preprocessing)
    return preprocessor(Manifest.model_validate_json(manifest.model_dump_json()), source.files)


def picture(width, height, mode="RGB"):
    size = width * height * Image.getmodebands(mode)
    return Image.frombytes(mode, (width, height), np.random.default_rng(size).bytes(size))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def letter_tokenizer():
    """BERT's tokenizer, with a token for each letter."""
    from transformers import BertTokenizer

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,!?"]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def save_bert(folder, head="BertForSequenceClassification", tokenizer=True, **settings):
    import transformers

    config = transformers.BertConfig(
        vocab_size=len(letter_tokenizer()),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=48,
        initializer_range=0.3,
        **settings,
    )
    model = getattr(transformers, head)(config).eval()
    model.save_pretrained(folder)
    if tokenizer:
        letter_tokenizer().save_pretrained(folder)
    return model
