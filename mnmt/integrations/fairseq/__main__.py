from mnmt.integrations.fairseq import USER_DIR

print(USER_DIR)
