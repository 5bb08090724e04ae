"""Pickles of version 1 look for `CalibrationReport` here."""

from ._network.report import CalibrationReport as CalibrationReport
