"""Runs a framework's profiler inside a job, from the first request on. Python 3.8, and its standard library only.

After an upgrade, a running job's older `sitecustomize` imports this package. So `session.answer` and
`main_thread.waiting`, which it uses, must keep their names and signatures.
"""
