// Find: starts searches, and merges their results into the targets of each image.
// `state.searches` maps a search ID to { name, action, cover_style, image_ids, ... }, where `image_ids` are still pending.

const SUBMIT_TIMEOUT_MS = 15000; // a request with no job by then was rejected

/** Return the target called `name`, after naming an unused one or appending a new one if there is none. */
function ensureTarget(targets, name, rawName = name) {
  const isUnused = (target) => !target.regions.length && ["", rawName].includes(target.name);
  const target = targets.find((other) => other.name === name) ?? targets.find(isUnused) ?? targets[targets.push({ regions: [] }) - 1];
  return Object.assign(target, { name });
}

/** Move the regions that were found under another name than `name` out of `target`, into a target of that name. */
function splitOffEarlierResults(targets, target, name) {
  const regions = target.regions.filter((region) => region.found_as && region.found_as !== name);
  if (!regions.length) return;
  targets.splice(targets.indexOf(target), 0, { ...target, name: regions[0].found_as, regions });
  Object.assign(target, { regions: target.regions.filter((region) => !regions.includes(region)), action: null });
}

class SearchController {
  constructor(tab) {
    this.tab = tab;
    this.state = tab.state;
    this.state.searches ??= {};
    this.statusElement = tab.findElement(".search-status");
  }

  /** Search `imageIds` for the name of `target`, which belongs to the open image. */
  async startSearch(target, imageIds) {
    const targets = this.tab.targets;
    const rawName = target.name;
    this.tab.clearErrors();
    this.statusElement.textContent = "";
    const name = await this.tab.callAction("parse_search", { text: rawName });
    if (!name) return;
    splitOffEarlierResults(targets, target, name);
    if (target.name === rawName) target.name = name;
    this.tab.activeIndex = targets.indexOf(target);
    for (const imageId of imageIds) ensureTarget((this.state.targets[imageId] ??= []), name, rawName);
    const id = createRandomId();
    const { action, cover_style } = target;
    const counts = { image_count: imageIds.length, region_counts: [] };
    this.state.searches[id] = { name, action, cover_style, image_ids: imageIds, createdAt: Date.now(), ...counts };
    this.tab.handleTargetsChange();
    this.tab.enqueueAction("find", { item: id });
  }

  /** Merge each finished entry of `results` (from `get_view`), and drop the searches that are complete. */
  applyResults(results) {
    for (const [id, search] of Object.entries(this.state.searches)) {
      const pendingIds = search.image_ids.filter((imageId) => {
        const result = results.find((entry) => entry.search_id === id && entry.image_id === imageId);
        if (!result) return Date.now() - search.createdAt < SUBMIT_TIMEOUT_MS;
        if (result.regions) this.addRegions(search, result);
        if (result.error) search.error = result.error;
        return !result.regions && !result.error;
      });
      if (pendingIds.length === search.image_ids.length) continue;
      search.image_ids = pendingIds;
      if (!pendingIds.length) {
        delete this.state.searches[id];
        this.reportOutcome(search);
      }
      this.tab.handleEdit();
    }
  }

  /** Replace the regions of an earlier search for the same name. Regions that the user drew are retained. */
  addRegions(search, { image_id: imageId, regions, action }) {
    const target = ensureTarget(this.state.targets[imageId], search.name);
    const drawnRegions = target.regions.filter((region) => region.found_as !== search.name);
    const foundRegions = regions.map((region) => ({ ...region, found_as: search.name }));
    Object.assign(target, { regions: [...drawnRegions, ...foundRegions], searched_name: search.name });
    target.action = search.action ?? target.action ?? action;
    target.cover_style = search.cover_style ?? target.cover_style;
    search.region_counts.push(regions.length);
    this.tab.histories[imageId]?.recordState(this.state.targets[imageId]);
  }

  reportOutcome({ name, error, image_count: imageCount, region_counts: counts }) {
    if (error) this.tab.showError(error);
    if (!counts.length) return;
    const total = counts.reduce((sum, count) => sum + count, 0);
    const scope = imageCount > 1 ? ` in ${counts.filter(Boolean).length} of ${imageCount} photos` : "";
    this.statusElement.textContent = `“${name}”: ${total} found${scope}. ${total ? "× removes one. " : ""}Check for any that were missed.`;
  }
}
