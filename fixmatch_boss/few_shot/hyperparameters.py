"""Every tuned number of the learner.

Constants elsewhere in this package only bound time, memory or rounding error, or decide what is
reported. An ablation is an argument: `FewLabelClassifier(hyperparameters=Hyperparameters(...))`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperparameters:
    """docs/performance.md says what the defaults were tuned on."""

    # The pool index.
    pca_dimensions: int = 256  # per backbone
    intermediate_feature_weight: float = 0.5  # more helps satellite tiles, less helps objects
    whitening_power: float = 0.6  # the strongest axes are often lighting or background
    variance_floor: float = 0.05  # of the mean variance; regularizes whitening
    max_neighbors: int = 15
    spectral_regularizer: float = 0.015  # less keeps only well-separated clusters
    second_graph_weight: float = 2.0  # of the last backbone; 1 builds no second graph

    # Near-duplicates. Shifted and dimmed copies are within both cosine distances.
    duplicate_distance: float = 0.2
    duplicate_whitened_distance: float = 0.35
    min_duplicate_groups: int = 32  # fewer groups are uniform-looking classes, not bursts

    # Ridge regression on the labels.
    ridge_penalty: float = 0.1  # for unit-length features; also of logistic regression
    label_logit_scale: float = 5  # converts least-squares scores to logits

    # Class names. Their strength is the inverse temperature at which they predict the labels.
    informative_words_prior: float = 0.75  # the prior probability of a strength above 0
    informative_codes_prior: float = 0.005  # the same, for names such as `class 2`
    max_name_strength: float = 5
    min_name_strength: float = 1  # weaker names neither replace a label nor detect unknown classes

    # The imbalance test.
    density_neighbor_fraction: float = 0.3  # k of the k-NN density, in mean class sizes
    imbalance_rank_shift: float = 0.4  # of the labels' mean density rank, in an imbalanced pool
    imbalance_skew_weight: float = 0.3  # of the skew of the predicted class sizes, beside that rank

    # The mixture.
    supervision_weight: float = 2.5  # of the labels' and names' logits, beside the likelihood
    concentration: float = 8  # the inverse temperature of the cosines with a component's mean
    smoothing: float = 0.35  # the weight of the neighbors' probabilities
    class_size_weight: float = 0.7  # below 1: a full correction amplifies its own errors
    em_iterations: int = 4  # more drift from the labels in an imbalanced pool

    # The head.
    distillation_penalty: float = 0.8  # pseudo-labels are noisier than labels
    logistic_weight: float = 0.1  # of logistic regression's logits, beside least-squares scores

    # Calibration: a logistic model of the accuracy, fitted by least squares.
    accuracy_whitening_weight: float = 6.6
    accuracy_margin_weight: float = 1.47
    accuracy_similarity_weight: float = -3.57
    accuracy_name_weight: float = 0.15
    accuracy_intercept: float = 3.45
    accuracy_prior_precision: float = 80  # with less, actively chosen labels bias the estimate

    # Out-of-distribution detection.
    atypical_gap: float = 0.36
    feature_gap_scale: float = 0.5  # gaps are wider in the features than in the name scores
    unknown_image_similarity: float = 0.75  # to the nearest core, relative to the cores' own
    unknown_text_similarity: float = 0.5  # texts of one class vary more than images do
    open_set_fraction: float = 0.2  # with fewer unknown nodes, the threshold falls in proportion
    outlier_similarity: float = 0.7  # relative to the median between neighboring nodes
    detector_slope: float = 12  # converts scores from 0 to 1 to logits
    atypical_penalty: float = 0.3  # keeps the confidence of an atypical item under 0.9
