"""Fitted models in versioned .npz files, without pickle."""

from pilr.storage.files import load, save

__all__ = ["load", "save"]
