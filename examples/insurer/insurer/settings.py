"""Settings for development. The database is a SQLite file, or PostgreSQL if `PGDATABASE` names one."""

import os
from pathlib import Path
from typing import Any

from perdure import Limit

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "perdure.django",
    "claims",
]
PERDURE = {"CHARTS": ["claims.flows.claim"], "OPTIONS": {"limits": {"pay": Limit(rate="2/s")}}}

DATABASES: dict[str, dict[str, Any]] = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "insurer.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
if "PGDATABASE" in os.environ:  # libpq reads PGHOST, PGPORT, PGUSER and PGPASSWORD itself.
    DATABASES["default"] = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}

DEBUG = True
SECRET_KEY = "for development only"
BANK_WEBHOOK_SECRET = "for development only"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "insurer.urls"
LOGIN_URL, LOGIN_REDIRECT_URL = "login", "my-claims"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": ["django.contrib.messages.context_processors.messages"]},
    }
]
