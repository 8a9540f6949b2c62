"""One reader under ``open_sentinel2`` and ``open_archive``.

1. Find: ``search`` gives STAC items, and ``files`` gives files.
2. Describe: ``stac`` and ``safe`` turn their format into the records of ``scene``. ``assets`` and ``datasets`` read the
   headers of other files, from which ``layers`` makes scenes of Sentinel-2, and ``rasters`` those of an archive.
3. Arrange: ``grids`` chooses the cube's grid, and ``mosaic`` makes a lazy cube of each day's scenes.
4. Read, in tasks: ``composite`` composites reflectance, with ``assets`` and ``offset``; ``averaging`` averages
   high-resolution images. Every file is opened through ``access``.
"""
