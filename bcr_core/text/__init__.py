"""English text: object names, the nouns of a caption, and transcriptions. Heavy libraries load on first use."""
