// The Conceal tab: per-image targets, the box editor, and card actions.
// A target is a `DrawnTarget` of messages.py. A region is { box } or { mask, point }, where `mask` is a server-side mask ID.

const COLOURS = ["#facc15", "#22d3ee", "#f472b6", "#a3e635", "#fb923c", "#c4b5fd"];

class ConcealTab extends Tab {
  initialize() {
    this.openImageId = null; // ID of the image in the editor
    this.state.active_indices ??= {}; // by image ID
    this.histories = {}; // image ID -> UndoHistory
    this.search = new SearchController(this);
    this.lastTargetName = "";
    this.precomputedKey = ""; // image ID and model of the last precompute request
    this.editor = new Editor(this.findElement("#box-editor"), {
      onAdd: (region) => this.addRegion(region),
      onChange: (region, box) => this.moveRegion(region, box),
      onRemove: (region) => this.removeRegion(region),
      onPick: (point) => this.segmentAtPoint(point),
      onSelect: (region) => this.activateTarget(this.targets.findIndex((target) => target.regions.includes(region))),
    });
    super.initialize();
  }

  get targets() {
    return this.state.targets[this.openImageId] ?? [];
  }

  /** The index of the target that receives new regions. */
  get activeIndex() {
    return Math.max(0, Math.min(this.state.active_indices[this.openImageId] ?? 0, this.targets.length - 1));
  }

  set activeIndex(index) {
    this.state.active_indices[this.openImageId] = index;
  }

  get history() {
    return this.histories[this.openImageId];
  }

  /** Whether the editor has loaded the selected image. */
  get isImageOpen() {
    return this.openImageId !== null && this.openImageId === this.state.image_id;
  }

  // Regions.

  addRegion(region) {
    this.targets[this.activeIndex]?.regions.push(region);
    this.handleTargetsChange();
  }

  moveRegion(region, box) {
    region.box = box;
    this.handleTargetsChange();
  }

  removeRegion(region, isUndoable = true) {
    for (const target of this.targets) target.regions = target.regions.filter((other) => other !== region);
    if (!isUndoable) this.history.amendState(this.targets);
    this.handleTargetsChange();
  }

  segmentAtPoint(point) {
    const mask = createRandomId();
    this.clearErrors();
    this.addRegion({ mask, point, createdAt: Date.now() });
    this.enqueueAction("segment", { image_id: this.openImageId, item: mask, point });
  }

  async addMaskFile(file) {
    const target = this.targets[this.activeIndex];
    const mask = createRandomId();
    this.clearErrors();
    if (!(await this.uploadFile("add_mask", file, { image_id: this.openImageId, item: mask }))) return;
    target.regions.push({ mask, point: [0.5, 0.5], createdAt: Date.now() });
    this.handleTargetsChange();
  }

  /** Remove mask regions whose segmentation failed or timed out, and display the error. */
  removeFailedMasks() {
    for (const region of this.targets.flatMap((target) => target.regions)) {
      const mask = this.view.masks[region.mask];
      const hasTimedOut = region.mask && !mask && Date.now() - region.createdAt > SUBMIT_TIMEOUT_MS;
      if (mask?.error) this.showError(mask.error);
      if (hasTimedOut || mask?.error) this.removeRegion(region, false);
    }
  }

  activateTarget(index) {
    this.activeIndex = index;
    this.renderTargets();
    this.handleEdit();
  }

  /** Undo (`offset` -1) or redo (1) a change to the open image's targets. */
  moveInHistory(offset) {
    if (!this.isImageOpen) return;
    const hadFocus = this.editor.viewport.contains(document.activeElement);
    this.history.recordState(this.targets); // a name may have been typed since the last entry
    this.state.targets[this.openImageId] = this.history.moveBy(offset);
    this.handleTargetsChange();
    if (hadFocus) this.editor.viewport.focus({ preventScroll: true });
  }

  handleTargetsChange() {
    this.history?.recordState(this.targets);
    this.renderTargets();
    this.handleEdit();
  }

  // Rendering.

  renderView(view) {
    super.renderView(view);
    if (view.image.id !== this.openImageId) this.openImage(view.image);
    this.findElement("#box-editor").classList.toggle("expired", view.image.expired);
    this.editor.shadeMargin(view.image.visible_box);
    this.search.applyResults(view.searches);
    this.removeFailedMasks();
    this.renderTargets();
    const encodingKey = `${view.image.id} ${this.state.form.model}`;
    const isEditing = !view.image.example || this.editCount > 0;
    if (isEditing && encodingKey !== this.precomputedKey) {
      this.precomputedKey = encodingKey;
      this.callAction("precompute");
    }
  }

  openImage(image) {
    this.openImageId = image.id;
    this.search.statusElement.textContent = "";
    this.state.targets[image.id] ??= image.targets;
    this.histories[image.id] ??= new UndoHistory(this.targets);
    const imageElement = this.findElement("#box-editor img");
    imageElement.removeAttribute("src");
    imageElement.dataset.preview = `large/${image.id}`;
    this.editor.setImageSize(image.size);
    this.loadPreviews();
    this.requestPoll();
  }

  /** Select an image. A new upload's target defaults to `lastTargetName`, since a batch usually shares one. */
  selectImage(imageId) {
    if (imageId === this.state.image_id) return;
    if (!imageId.startsWith("example-")) this.state.targets[imageId] ??= [{ name: this.lastTargetName, regions: [] }];
    super.selectImage(imageId);
  }

  renderTargets() {
    const items = this.targets.flatMap(({ name, regions }, index) =>
      regions.map((region) => {
        const maskBox = this.view.masks[region.mask]?.box;
        const preview = maskBox && this.fetchPreview(`mask/${region.mask}`);
        const box = region.box ?? maskBox ?? [...region.point, ...region.point];
        return { region, box, preview, name, colour: COLOURS[index % COLOURS.length], isActive: index === this.activeIndex };
      }),
    );
    this.editor.renderRegions(items);
    this.findElement("#box-editor").style.setProperty("--colour", COLOURS[this.activeIndex % COLOURS.length]);
    this.findElement("[data-do=undo]").disabled = !this.history?.hasEntry(-1);
    this.findElement("[data-do=redo]").disabled = !this.history?.hasEntry(1);
    this.renderTargetNames();
  }

  /** Render one row per target. The first row's input is labelled "Object". */
  renderTargetNames() {
    const list = this.findElement(".targets");
    const rowCount = Math.max(1, this.targets.length);
    while (list.children.length > rowCount) list.lastElementChild.remove();
    while (list.children.length < rowCount) {
      const row = list.appendChild(list.firstElementChild.cloneNode(true));
      row.querySelector("input").removeAttribute("id");
      row.querySelector("input").ariaLabel = `Name of target ${list.children.length}`;
    }
    this.targets.forEach(({ name, action, cover_style: coverStyle }, index) => {
      const row = list.children[index];
      const input = row.querySelector("input");
      row.style.setProperty("--colour", COLOURS[index % COLOURS.length]);
      row.classList.toggle("active", index === this.activeIndex);
      for (const button of row.querySelectorAll("button")) button.dataset.item = index;
      const select = row.querySelector("select");
      const choice = action === "cover" ? (coverStyle ?? "fill") : "perturb";
      if (select.value !== choice) select.value = choice;
      if (input.value !== name) input.value = name;
    });
  }

  // Events.

  async handleButtonClick(action, button) {
    const { item } = button.dataset;
    if (action === "add_target") {
      this.activeIndex = this.targets.push({ name: "", regions: [] }) - 1;
      this.handleTargetsChange();
      this.findElement(".targets").lastElementChild.querySelector("input").focus();
    } else if (action === "remove_target") {
      this.targets.splice(Number(item), 1);
      this.activeIndex = 0;
      this.handleTargetsChange();
    } else if (action === "find" && this.isImageOpen) {
      await this.search.startSearch(this.targets[Number(item)], [this.openImageId]);
    } else if (action === "find_all" && this.isImageOpen) {
      await this.search.startSearch(this.targets[this.activeIndex], this.view.upload_ids);
    } else if (action === "undo" || action === "redo") {
      this.moveInHistory(action === "undo" ? -1 : 1);
    } else if (action === "add_boxes") {
      this.targets[this.activeIndex].regions.push(...JSON.parse(item).map((box) => ({ box })));
      this.handleTargetsChange();
      this.findElement("#box-editor").scrollIntoView({ behavior: "smooth", block: "center" });
    } else if (action === "show") {
      this.state.selected_method = item;
      this.handleEdit();
      await super.handleButtonClick(action, button);
    } else if (action === "add_judge") {
      this.enqueueAction(action, { item, text: button.previousElementSibling.value });
    } else if (action === "archive") {
      const href = await this.callAction(action);
      if (href) Object.assign(document.createElement("a"), { href, download: "concealed.zip" }).click();
    } else {
      await super.handleButtonClick(action, button);
    }
  }

  addListeners() {
    const list = this.findElement(".targets");
    const findRowIndex = (node) => [...list.children].findIndex((row) => row.contains(node));
    list.addEventListener("input", ({ target }) => {
      const index = findRowIndex(target);
      const editedTarget = this.state.targets[this.state.image_id]?.[index]; // of the selected image, even if still loading
      let changes = { name: target.value };
      if (target.tagName === "SELECT") changes = target.value === "perturb" ? { action: "perturb" } : { action: "cover", cover_style: target.value };
      else if (index === 0) this.lastTargetName = target.value;
      Object.assign(editedTarget ?? {}, changes);
      if (this.isImageOpen) this.renderTargets();
    });
    list.addEventListener("focusin", ({ target }) => {
      if (this.isImageOpen) this.activateTarget(findRowIndex(target));
    });
    list.addEventListener("change", () => this.isImageOpen && this.handleTargetsChange());
    addEventListener("keydown", (event) => {
      const offset = { z: event.shiftKey ? 1 : -1, y: 1 }[event.key?.toLowerCase()];
      const isTyping = event.target.matches("input[type=text], textarea");
      if (!offset || !(event.ctrlKey || event.metaKey) || isTyping || !this.isVisible) return;
      event.preventDefault();
      this.moveInHistory(offset);
    });
    this.findElement(".mask-file input").addEventListener("change", ({ target }) => {
      if (target.files.length) this.addMaskFile(target.files[0]);
      target.value = "";
    });
    this.findElement("form.ask").addEventListener("submit", (event) => {
      event.preventDefault();
      this.enqueueAction("ask", { text: event.target.elements.question.value });
    });
    super.addListeners();
  }
}
