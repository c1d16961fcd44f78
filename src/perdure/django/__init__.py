"""The Django app. Add `perdure.django` to `INSTALLED_APPS`, and name your charts in the setting `PERDURE`."""

from perdure.errors import extra

with extra("django"):
    from perdure.django.engines import engine
    from perdure.django.filters import in_state

__all__ = ["engine", "in_state"]
