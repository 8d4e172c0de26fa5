"""A table as people have them, and the transformer that they would fit on it."""

import numpy as np
import pandas as pd
import torch
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from torch import nn


def homes(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"h{k}" for k in range(count)],
            "area": random.lognormal(4.5, 0.4, count).round(1),
            "listed": 1.7e9 + random.integers(100, size=count),
            "rooms": random.integers(1, 5, count),
            "city": random.choice(
                ["Oslo", "Tromsø", " Bergen", "Bodø"], count, p=[0.5, 0.3, 0.15, 0.05]
            ),
            "zone": random.choice(["01", "1", "1.0", "NA"], count),
            "garden": random.random(count) < 0.5,
            "grade": random.choice(["low", "mid", "high"], count),
        }
    )
    frame.loc[1::7, "area"] = frame.loc[2::9, "city"] = np.nan
    return frame


def usual_transformer():
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    words = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    return ColumnTransformer(
        [
            ("numbers", numbers, pd.Index(["area", "listed"])),
            ("words", words, ["city", "zone"]),
            ("codes", OneHotEncoder(drop="if_binary"), ["rooms", "garden"]),
            ("ranks", OrdinalEncoder(categories=[["low", "mid", "high"]]), ["grade"]),
        ]
    )


def dense(made):
    return np.asarray(made.toarray() if hasattr(made, "toarray") else made, float)


def network(features):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(features, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 1))


def answers(model, transformer, frame):
    with torch.no_grad():
        return model.eval()(torch.tensor(dense(transformer.transform(frame))).float()).numpy()


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")
