"""The engine's tables have no models. Django sends the signals of `migrate` only to an app that has this module."""
