"""From labelled images to episodes: catalog, split, decoded image set, sampler."""

from toan.data.catalog import Catalog
from toan.data.copies import distinct
from toan.data.downloads import DATASETS, download
from toan.data.entries import Entry, InMemory, Item, LabelledImage, Photo, plain_label
from toan.data.episodes import EpisodeSampler
from toan.data.folders import list_classes, list_images
from toan.data.image_set import ImageSet, load_images
from toan.data.images import READER, Source, as_float, read_image
from toan.data.labelled import Data, labelled_images, open_dataset
from toan.data.listings import PARTS
from toan.data.names import canonical, name_some
from toan.data.resuming import as_first_named, check_same_images
from toan.data.sources import DatasetImages, Sources, each_image, is_dataset
from toan.data.splits import SPLIT_SEED, SPLITS, Split, SplitChoice, resolve_split
from toan.data.synthetic import write_synthetic

__all__ = [
    "DATASETS",
    "PARTS",
    "READER",
    "SPLITS",
    "SPLIT_SEED",
    "Catalog",
    "Data",
    "DatasetImages",
    "Entry",
    "EpisodeSampler",
    "ImageSet",
    "InMemory",
    "Item",
    "LabelledImage",
    "Photo",
    "Source",
    "Sources",
    "Split",
    "SplitChoice",
    "as_first_named",
    "as_float",
    "canonical",
    "check_same_images",
    "distinct",
    "download",
    "each_image",
    "is_dataset",
    "labelled_images",
    "list_classes",
    "list_images",
    "load_images",
    "name_some",
    "open_dataset",
    "plain_label",
    "read_image",
    "resolve_split",
    "write_synthetic",
]
