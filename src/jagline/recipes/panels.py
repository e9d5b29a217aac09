"""What a recipe adds to a run's report.

At the end of `train`, `Recipe.report` gets a `Sample` and returns panels. They are kept in the run as JSON, so the page
is drawn without the recipe. Every string is shown as text, and numbers may be numpy's.
"""

from jagline.pipeline._panels import Bars, Curves, Graph, MarkedText, Panel, Sample, Table

__all__ = ["Bars", "Curves", "Graph", "MarkedText", "Panel", "Sample", "Table"]
