"""Keras support that plugins share. It imports no framework but Keras, and nothing in it is public.

A plugin tells it about the framework under Keras through `adapter.Adapter`.
"""

from keras import Layer, Model, Optimizer, Variable

from distcore_keras._private import set_storage, storage

__all__ = ["Layer", "Model", "Optimizer", "Variable", "set_storage", "storage"]
