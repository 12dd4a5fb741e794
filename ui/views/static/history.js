// Undo and redo for one image's targets.

const MAX_HISTORY_LENGTH = 200;

/** A linear history of JSON-serialisable states. */
class UndoHistory {
  constructor(state) {
    this.snapshots = [JSON.stringify(state)];
    this.index = 0;
  }

  /** Append `state` and discard the redo entries, unless it equals the current entry. */
  recordState(state) {
    const snapshot = JSON.stringify(state);
    if (snapshot === this.snapshots[this.index]) return;
    this.snapshots = [...this.snapshots.slice(0, this.index + 1), snapshot].slice(-MAX_HISTORY_LENGTH);
    this.index = this.snapshots.length - 1;
  }

  /** Replace the current entry with `state`, for a change that the user did not make. */
  amendState(state) {
    this.index = Math.max(0, this.index - 1);
    this.snapshots.length = this.index + 1;
    this.recordState(state);
  }

  hasEntry(offset) {
    return this.index + offset in this.snapshots;
  }

  /** Move by `offset` entries (-1 undoes, 1 redoes) if possible, and return the state there. */
  moveBy(offset) {
    if (this.hasEntry(offset)) this.index += offset;
    return JSON.parse(this.snapshots[this.index]);
  }
}
