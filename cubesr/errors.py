"""The exceptions that cubesr raises. Each message names the cause and the remedy."""


class CubesrError(Exception):
    """Base of every error that cubesr raises on purpose."""


class InputError(CubesrError, ValueError):
    """A cube, date or option cannot be used as given."""


class SourceError(CubesrError, ValueError):
    """A STAC source or one of its items cannot give the cube that was asked for."""


class ReadError(CubesrError, OSError):
    """The pixels of a STAC item could not be read."""


class ModelError(CubesrError, ValueError):
    """A model name, size or checkpoint cannot be used."""


class OutputExistsError(CubesrError, FileExistsError):
    """Writing would destroy something that is already there."""
