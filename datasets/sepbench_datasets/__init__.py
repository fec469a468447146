"""Built-in datasets. Importing a module registers its plugins."""

from sepbench_datasets import bundled, circles, folder, gaussians, hard, images, npz, spheres, table

__all__ = ["bundled", "circles", "folder", "gaussians", "hard", "images", "npz", "spheres", "table"]
