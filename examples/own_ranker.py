"""A model of your own on jagline's features, from raw files to ONNX: python own_ranker.py TRAIN VALID OUT"""

import sys

import torch
from torch import nn

import jagline as jl
from jagline.features import Features, FieldVectors

train, valid, out = sys.argv[1:]
features = Features.fit(train, label="click")
print(features.describe())

width = len(features.fields) * 8
model = nn.Sequential(FieldVectors(features.layout, 8), nn.Flatten(), nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
data = {"train": features.encode(train), "valid": features.encode(valid), "metrics": features.metrics}
run = jl.fit(model, features.loss, **data, optimizer=optimizer, batch_size=256, epochs=3, out=f"{out}/run")
print(run.metrics)

rows = [{"user": "u1", "item": "i7", "price": 9.5}, {"user": "new", "item": "i7", "price": None}]
print(jl.predict(model, features.encode(rows)).sigmoid())

jl.export(model, f"{out}/export", example=features.batch(rows))
features.save(f"{out}/features")  # Features.load gives them back, to encode rows for the export
