import os

INSTALLED_APPS = ["perdure.django", "tests.django_app.desk"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
SECRET_KEY = "test"
if "PGDATABASE" in os.environ:
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
    database["OPTIONS"] = {"application_name": "the ORM & co"}
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DESK_FILE"]}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
DATABASES = {"default": {**database, "CONN_MAX_AGE": None}}

FLOWS = "tests.django_app.desk.flows"
PERDURE = {
    "CHARTS": [
        f"{FLOWS}.{name}" for name in ("door", "every", "crowd", "clumsy", "keyed", "parent", "hooked", "stepped")
    ],
    "MAX_CONNECTIONS": 3,
    "OPTIONS": {"on_emit": f"{FLOWS}.emitted", "schema": "flows"},
}
