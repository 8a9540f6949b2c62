"""Sphinx's settings, for ``make docs``."""

from pathlib import Path

import nbformat

project = html_title = "cubesr"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
exclude_patterns = ["notebooks/*/*"]  # checkpoints, and what a notebook has written
html_theme = "furo"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = False
myst_heading_anchors = 3
nitpicky = True
nitpick_ignore_regex = [("py:class", r"(?!cubesr\.).*")]  # the types of other packages
smartquotes = False  # it would join the two hyphens of an option

autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most are aliases of private modules; the docstrings give the types
napoleon_use_ivar = True  # or a documented attribute is listed twice
napoleon_use_param = False  # parameters that share a description stay together
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

nb_execution_in_temp = True
nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_timeout = 300
nb_merge_streams = True
nb_output_stderr = "remove"  # progress bars


def append_check(app, page, source):
    """End each notebook with a hidden cell that checks its results, so that one run serves the site and the tests."""
    if page.startswith("notebooks/"):
        checks, name = Path(__file__).parents[1] / "tests/notebook_checks.py", Path(page).name.replace("-", "_")
        code = f"import runpy; runpy.run_path({str(checks)!r})['check_{name}'](**globals())"
        notebook = nbformat.reads(source[0], nbformat.NO_CONVERT)
        notebook.cells.append(nbformat.v4.new_code_cell(code, metadata={"tags": ["remove-cell"]}))
        source[0] = nbformat.writes(notebook)


def link_to_notebook_pages(app, page, source):
    """docs/notebooks is a link to the notebooks' folder, which Sphinx knows by that name only."""
    source[0] = source[0].replace("](../notebooks/", "](notebooks/")


def setup(app):
    app.connect("source-read", link_to_notebook_pages)
    app.connect("source-read", append_check)
