from ._encoder import Layout as Layout
from ._features import Features as Features
from ._field_vectors import FieldVectors as FieldVectors
from ._options import FeatureOptions as FeatureOptions
from ._statistics import Statistics as Statistics
from ._statistics_lookup import StatisticsLookup as StatisticsLookup
