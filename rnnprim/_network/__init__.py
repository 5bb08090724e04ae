"""Networks and dense layers: their settings, weights, precisions and calibration."""
