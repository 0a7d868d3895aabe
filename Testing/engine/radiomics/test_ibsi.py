"""The IBSI digital phantom, mapped with a window that covers the whole mask."""

import csv

import numpy as np
import pytest

from hypercombiner.io.images import read_image
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.families import FEATURES
from hypercombiner.radiomics.windows import compute_window_features

# For each family, the format of IBSI's tags, and `feature:tag` pairs.
TAGS = {
    ("firstorder", "stat_{}"): """
        Mean:mean Variance:var Skewness:skew Kurtosis:kurt Median:median Minimum:min 10Percentile:p10
        90Percentile:p90 Maximum:max InterquartileRange:iqr Range:range MeanAbsoluteDeviation:mad
        RobustMeanAbsoluteDeviation:rmad Energy:energy RootMeanSquared:rms""",
    ("firstorder", "ih_{}"): "Entropy:entropy Uniformity:uniformity",
    ("glcm", "cm_{}_3D_avg"): """
        MaximumProbability:joint_max JointAverage:joint_avg SumSquares:joint_var JointEntropy:joint_entr
        DifferenceAverage:diff_avg DifferenceVariance:diff_var DifferenceEntropy:diff_entr SumAverage:sum_avg
        SumEntropy:sum_entr JointEnergy:energy Contrast:contrast Id:inv_diff Idn:inv_diff_norm
        Idm:inv_diff_mom Idmn:inv_diff_mom_norm InverseVariance:inv_var Correlation:corr
        Autocorrelation:auto_corr ClusterTendency:clust_tend ClusterShade:clust_shade
        ClusterProminence:clust_prom Imc1:info_corr1 Imc2:info_corr2""",
    ("glrlm", "rlm_{}_3D_avg"): """
        ShortRunEmphasis:sre LongRunEmphasis:lre LowGrayLevelRunEmphasis:lgre HighGrayLevelRunEmphasis:hgre
        ShortRunLowGrayLevelEmphasis:srlge ShortRunHighGrayLevelEmphasis:srhge
        LongRunLowGrayLevelEmphasis:lrlge LongRunHighGrayLevelEmphasis:lrhge GrayLevelNonUniformity:glnu
        GrayLevelNonUniformityNormalized:glnu_norm RunLengthNonUniformity:rlnu
        RunLengthNonUniformityNormalized:rlnu_norm RunPercentage:r_perc GrayLevelVariance:gl_var
        RunVariance:rl_var RunEntropy:rl_entr""",
    ("glszm", "szm_{}_3D"): """
        SmallAreaEmphasis:sze LargeAreaEmphasis:lze LowGrayLevelZoneEmphasis:lgze
        HighGrayLevelZoneEmphasis:hgze SmallAreaLowGrayLevelEmphasis:szlge
        SmallAreaHighGrayLevelEmphasis:szhge LargeAreaLowGrayLevelEmphasis:lzlge
        LargeAreaHighGrayLevelEmphasis:lzhge GrayLevelNonUniformity:glnu
        GrayLevelNonUniformityNormalized:glnu_norm SizeZoneNonUniformity:zsnu
        SizeZoneNonUniformityNormalized:zsnu_norm ZonePercentage:z_perc GrayLevelVariance:gl_var
        ZoneVariance:zs_var ZoneEntropy:zs_entr""",
    ("gldm", "ngl_{}_3D"): """
        SmallDependenceEmphasis:lde LargeDependenceEmphasis:hde LowGrayLevelEmphasis:lgce
        HighGrayLevelEmphasis:hgce SmallDependenceLowGrayLevelEmphasis:ldlge
        SmallDependenceHighGrayLevelEmphasis:ldhge LargeDependenceLowGrayLevelEmphasis:hdlge
        LargeDependenceHighGrayLevelEmphasis:hdhge GrayLevelNonUniformity:glnu DependenceNonUniformity:dcnu
        DependenceNonUniformityNormalized:dcnu_norm GrayLevelVariance:gl_var DependenceVariance:dc_var
        DependenceEntropy:dc_entr""",
    ("ngtdm", "ngt_{}_3D"): """
        Coarseness:coarseness Contrast:contrast Busyness:busyness Complexity:complexity Strength:strength""",
}


def test_features_match_the_consensus_values_to_three_significant_digits(real_data):
    directory = real_data / "reference" / "ibsi-phantom"
    image, mask = (
        read_image(directory / "phantom.nii.gz").array,
        read_image(directory / "mask.nii.gz").array > 0,
    )
    with (directory / "reference-values.csv").open(encoding="utf-8-sig") as file:
        consensus = {row["tag"]: row["reference value"] for row in csv.DictReader(file)}
    expected = {
        f"{family}_{name}": float(consensus[pattern.format(tag)])
        for (family, pattern), pairs in TAGS.items()
        for name, tag in (pair.split(":") for pair in pairs.split())
    }
    assert set(FEATURES) - set(expected) == {"firstorder_TotalEnergy", "glcm_MCC"}  # IBSI defines neither.

    values = compute_window_features(
        image, mask, mask, list(expected), radius=5, binning=Binning(1), voxel_mm3=8
    )
    values[list(expected).index("firstorder_Kurtosis")] -= 3  # IBSI reports excess kurtosis.
    rounded = {name: float(f"{row[0]:.3g}") for name, row in zip(expected, values, strict=True)}
    assert rounded == expected
    assert np.ptp(values, axis=1) == pytest.approx(0, abs=1e-9)
