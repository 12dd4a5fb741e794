"""A one-line description of each score."""

SCORE_DESCRIPTIONS = {
    "C": "Concealment: the clean caption names the object and the new one does not. Higher is better.",
    "GP": "Global preservation: the fraction of the clean caption's noun phrases that stay. Higher is better.",
    "GP_rest": "GP without counting the hidden object as lost.",
    "GH": "Grounded hallucination: the fraction of noun phrases that are new and that the detector cannot find.",
    "GH_head": "GH on head nouns alone, so that a reworded phrase is not new.",
    "GH_most": "GH on head nouns if every new one that the detector cannot check were invented: an upper bound.",
    "SD": "Semantic drift: 1 minus the cosine of the two captions' sentence embeddings. Lower is better.",
    "SSIM": "Structural similarity of the two images; 1 is identical.",
    "LPIPS": "Perceptual distance of the two images (VGG); 0 is identical.",
    "hidden": "The verdict, over the cases where the model saw the object in the original.",
    "hidden_jpeg": "Still hidden after saving as JPEG at quality 75.",
    "hidden_half": "Still hidden after halving the size.",
    "transfer": "Hidden from a second model too, over the cases where that one saw the object.",
    "paper_yes": 'The model answers yes to the paper\'s "Is there a X in the image?".',
    "eps_used": "The largest change of any channel of any pixel, from 0 to 1.",
    "outside": "The fraction of images changed outside the boxes.",
    "steps": "Optimisation steps taken.",
    "seconds": "From the photo to the verdict, including all judge queries, without loading the model.",
}
