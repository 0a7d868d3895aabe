"""The voxel-wise PET/MRI radiomics pipeline of Chan et al. (EJNMMI Research, 2023), using scikit-learn."""
