"""Raw columns in, model inputs out: the feature handling of the `ctr` recipe, for any model.

features = Features.fit("train.csv", label="click")
model = nn.Sequential(FieldVectors(features.layout, 16), nn.Flatten(), nn.Linear(len(features.fields) * 16, 1))
jl.fit(model, features.loss, features.encode("train.csv"), ...)
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
