"""The operators of `ai.onnx.ml`, which scikit-learn, XGBoost and LightGBM export.

All but the trees expand into standard operators. Where ONNX is vague, they do as onnxruntime does.
"""

from packager.import_.ml import (  # noqa: F401 - they fill the table of handlers
    encoders,
    ensembles,
    linear,
    preprocessing,
    svm,
)
from packager.import_.ml.steps import DOMAIN

__all__ = ["DOMAIN"]
