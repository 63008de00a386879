"""Sphinx configuration."""

import shutil
from pathlib import Path

import gpytorch_dekl

project = "gpytorch_dekl"
release = gpytorch_dekl.__version__
copyright = "2026, the gpytorch_dekl developers"

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are committed with their outputs.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Shape", "notes_style")]
napoleon_use_ivar = True

# Sphinx reads only from its own folder, and symbolic links do not survive a checkout on Windows.
_docs = Path(__file__).parent
(_docs / "notebooks").mkdir(exist_ok=True)
for _notebook in _docs.parent.glob("examples/*.ipynb"):
    shutil.copy(_notebook, _docs / "notebooks")
