"""The only code that runs inside a job. `mltop run` puts this folder on PYTHONPATH, so each name here shadows one."""
