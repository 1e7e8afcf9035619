from batchfeed.formats.examples.inference import FeatureSurvey


def infer_features(payloads):
    """What a survey makes of these Examples. A bad one raises."""
    survey = FeatureSurvey()
    for record, payload in enumerate(payloads):
        survey.add_one(payload, record)
    return survey.features()
