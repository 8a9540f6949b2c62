"""One record for each sensor: its bands, their roles, pixel sizes and point spread, and the classes of its mask."""

from dataclasses import dataclass, replace

# A band's role is its STAC common name. Inside cubesr, every band goes by its role.
RGB = ("red", "green", "blue")
RGBN = (*RGB, "nir")
# Sentinel-2's bands of 20 m. In a cube they lie on the 10 m grid, each pixel as a block of 2 x 2.
BANDS_20M = ("rededge1", "rededge2", "rededge3", "nir08", "swir16", "swir22")
TEN_BANDS = (*RGBN, *BANDS_20M)
# What tools call a role, for any sensor: in lower case, without separators.
SPELLINGS = {
    "red": ("r",),
    "green": ("g",),
    "blue": ("b",),
    "nir": ("n", "nir1", "nearir", "nearinfrared", "infrared", "broadnir", "nirbroad"),
    "rededge1": ("re1",),
    "rededge2": ("re2",),
    "rededge3": ("re3",),
    "nir08": ("narrownir", "nirnarrow"),
    "swir16": ("swir1",),
    "swir22": ("swir2",),
    "coastal": ("coastalaerosol", "coastalblue"),
    "nir09": ("watervapour", "watervapor"),
}


@dataclass(frozen=True)
class Band:
    role: str
    name: str  # as the sensor's products call it
    pixel_m: float
    psf_sigma_px: float | None = None  # of a Gaussian point spread function, in the band's own pixels
    spellings: tuple[str, ...] = ()  # besides its name and its role's, for this sensor only


@dataclass(frozen=True)
class MaskClasses:
    """The values of a scene classification. Any value that is not listed is no-data or defective."""

    ground: tuple[int, ...]
    cloud: tuple[int, ...]
    shadow: tuple[int, ...]
    snow: int  # one of ``ground``
    unclassified: int  # one of ``ground``
    vegetation: int  # one of ``ground``


@dataclass(frozen=True)
class Sensor:
    name: str
    bands: tuple[Band, ...]
    mask: MaskClasses
    scale: float  # reflectance is ``stored * scale + offset`` in its current products
    offset: float
    corner_m: float = 0  # the easting and northing of one pixel corner in every UTM zone that it uses
    uses_southern_zones: bool = True  # or else the northern ones, with negative northings

    def get_band(self, role: str) -> Band:
        return next(band for band in self.bands if band.role == role)

    @property
    def all_roles(self) -> tuple[str, ...]:
        return tuple(band.role for band in self.bands)

    @property
    def pixel_m(self) -> float:
        """The pixel size of its finest bands."""
        return min(band.pixel_m for band in self.bands)

    @property
    def roles(self) -> tuple[str, ...]:
        """Its finest bands, which are loaded and upscaled by default."""
        return tuple(band.role for band in self.bands if band.pixel_m == self.pixel_m)

    @property
    def psf_sigma_px(self) -> dict[str, float]:
        """By role, for the bands whose point spread is known."""
        return {band.role: band.psf_sigma_px for band in self.bands if band.psf_sigma_px is not None}


SENTINEL2 = Sensor(
    "Sentinel-2",
    (
        # The point spread is from the MTF at Nyquist in CNES's sensorsio.
        Band("red", "B04", 10, 0.543),
        Band("green", "B03", 10, 0.511),
        Band("blue", "B02", 10, 0.491),
        Band("nir", "B08", 10, 0.552),
        Band("rededge1", "B05", 20, 0.466),
        Band("rededge2", "B06", 20, 0.470),
        Band("rededge3", "B07", 20, 0.469),
        Band("nir08", "B8A", 20, 0.477, spellings=("nir2", "rededge4")),
        Band("swir16", "B11", 20, 0.562),
        Band("swir22", "B12", 20, 0.580),
        Band("coastal", "B01", 60),
        Band("nir09", "B09", 60),
    ),
    # The SCL's ground is terrain shadow, vegetation, bare soil, water, unclassified and snow.
    MaskClasses(ground=(2, 4, 5, 6, 7, 11), cloud=(8, 9, 10), shadow=(3,), snow=11, unclassified=7, vegetation=4),
    scale=1e-4,
    offset=-0.1,  # from processing baseline 04.00 on, ESA adds 1000 to every stored value
)


def _list_landsat_bands(**numbers: int) -> tuple[Band, ...]:
    return tuple(Band(role, f"SR_B{number}", 30) for role, number in numbers.items())


# Collection 2 Level-2. The reader turns its QA_PIXEL into the classes of the SCL.
LANDSAT_OLI = Sensor(
    "Landsat",
    _list_landsat_bands(red=4, green=3, blue=2, nir=5, swir16=6, swir22=7),
    SENTINEL2.mask,
    scale=2.75e-5,
    offset=-0.2,
    corner_m=15,
    uses_southern_zones=False,
)
LANDSAT_TM = replace(LANDSAT_OLI, bands=_list_landsat_bands(red=3, green=2, blue=1, nir=4, swir16=5, swir22=7))
# By mission. Landsat 7's ETM+ numbers its bands as TM does.
LANDSAT = {4: LANDSAT_TM, 5: LANDSAT_TM, 7: LANDSAT_TM, 8: LANDSAT_OLI, 9: LANDSAT_OLI}
