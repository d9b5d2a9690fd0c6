"""This folder goes on the program's PYTHONPATH. Its modules run in any Python from 3.8, and import none of ours."""
