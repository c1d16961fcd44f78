"""Work on many instances or beside them: bulk changes, checks, migrations, retention, dead letters, schedules."""
