// Base class of both tabs: stores the form state, sends it with each action, and renders the server's responses.
// Images and jobs are server-side. All other state is in sessionStorage, so it survives a reload.

const BUSY_POLL_MS = 300;
const IDLE_POLL_MS = 1500;
const FAST_POLL_DURATION_MS = 3000; // after an action, poll at BUSY_POLL_MS for this long
const VISIBILITY_THRESHOLD = 0.95;

function createRandomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Store `value` as JSON. Errors are ignored, because browsers may deny storage to an embedded page. */
function saveToSession(key, value) {
  try {
    sessionStorage.setItem(`bcr-${key}`, JSON.stringify(value));
  } catch {}
}

function loadFromSession(key) {
  try {
    return JSON.parse(sessionStorage.getItem(`bcr-${key}`));
  } catch {
    return null;
  }
}

/** Return the secret ID under which the server stores this browser tab's images and jobs. */
function getClientId() {
  window.bcrClientId ??= loadFromSession("client-id") ?? createRandomId();
  saveToSession("client-id", window.bcrClientId);
  return window.bcrClientId;
}

/** Select the tab that was selected before a reload, and store each later selection. */
function restoreSelectedTab() {
  const buttons = [...document.querySelectorAll("#tabs [role=tab]")];
  buttons.find((button) => button.textContent === loadFromSession("selected-tab"))?.click();
  addEventListener("pagehide", () => {
    saveToSession("selected-tab", document.querySelector("#tabs [role=tab][aria-selected=true]")?.textContent);
  });
}

class Tab {
  /** `gradio` holds the `server`, `trigger` and `upload` objects that gr.HTML passes to its script. */
  constructor(element, gradio) {
    this.root = element.querySelector(".tab");
    this.gradio = gradio;
    this.name = this.root.dataset.tab;
    this.form = this.root.querySelector("form.settings");
    this.state = { image_id: null, selected_method: null, targets: {}, ...loadFromSession(this.name) };
    this.view = null; // the last `get_view` response
    this.digests = {}; // panel name -> digest of its rendered HTML
    this.previews = new Map(); // preview key -> promise of a data URL
    this.editCount = 0; // detects responses that predate an edit
    this.fastPollUntil = 0;
    this.isAwaitingStart = false; // the form was submitted, and its job is not displayed yet
  }

  initialize() {
    this.restoreForm();
    this.addListeners();
    this.enqueueAction("open");
    this.runPollLoop();
  }

  findElement(selector) {
    return this.root.querySelector(selector);
  }

  get isVisible() {
    return this.root.offsetParent !== null;
  }

  // Form state.

  readForm() {
    const values = {};
    for (const field of this.form.elements) {
      if (!field.name || (field.type === "radio" && !field.checked)) continue;
      if ("list" in field.dataset) values[field.name] = [...(values[field.name] ?? []), ...(field.checked ? [field.value] : [])];
      else values[field.name] = field.type === "checkbox" ? field.checked : field.value;
    }
    return values;
  }

  restoreForm() {
    for (const field of this.form.elements) {
      const value = this.state.form?.[field.name];
      if (value === undefined) continue;
      if ("list" in field.dataset) field.checked = value.includes(field.value);
      else if (field.type === "radio") field.checked = value === field.value;
      else if (field.type === "checkbox") field.checked = value;
      else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
    }
  }

  /** Return a deep copy of the current state merged with `fields`. */
  buildMessage(fields = {}) {
    this.state.form = this.readForm();
    return structuredClone({ client_id: getClientId(), is_page_hidden: document.hidden, ...this.state, ...fields });
  }

  /** Persist the state and request a poll. Call after any change to `state` or to the form. */
  handleEdit() {
    this.editCount += 1;
    this.state.form = this.readForm();
    saveToSession(this.name, this.state);
    this.requestPoll();
  }

  selectImage(imageId) {
    this.state.image_id = imageId;
    this.state.selected_method = null;
    this.root.classList.add("switching"); // hides the previous image's results until the next response
    this.handleEdit();
  }

  // Server requests.

  /** Send `action` through Gradio's queue, which carries the client's ZeroGPU token. */
  enqueueAction(action, fields = {}) {
    this.gradio.trigger("action", this.buildMessage({ action, ...fields }));
    this.requestPoll();
  }

  /** Call a synchronous `action` and return its value; on failure, display the error and return null. */
  async callAction(action, fields = {}) {
    const response = await this.gradio.server.handle_call(this.buildMessage({ action, ...fields })).catch(() => null);
    if (response && !response.error) return response.value;
    this.showError(response?.error ?? "The server did not respond; try again.");
    return null;
  }

  requestPoll() {
    this.fastPollUntil = Date.now() + FAST_POLL_DURATION_MS;
    this.wakePollLoop?.();
  }

  async runPollLoop() {
    for (;;) {
      const editCount = this.editCount;
      const message = this.buildMessage({ action: "get_view", digests: this.digests });
      const response = await this.gradio.server.handle_call(message).catch(() => null);
      await this.renderConnectionState(Boolean(response?.value));
      if (response?.value && message.image_id === this.state.image_id) this.renderView(response.value);
      if (editCount !== this.editCount) continue;
      const isFastPolling = this.isVisible && (this.view?.busy || Date.now() < this.fastPollUntil);
      await new Promise((resolve) => {
        this.wakePollLoop = resolve;
        setTimeout(resolve, isFastPolling ? BUSY_POLL_MS : IDLE_POLL_MS);
      });
    }
  }

  /** Display why polls fail: the login is no longer valid, or the server is unreachable. */
  async renderConnectionState(isConnected) {
    const notice = this.findElement(".logged-out");
    const loginCheck = isConnected ? null : await fetch(notice.dataset.checkUrl).catch(() => null);
    notice.hidden = loginCheck?.status !== 401;
    this.findElement(".offline").hidden = isConnected || !notice.hidden;
    this.root.classList.toggle("disconnected", !isConnected);
    if (!isConnected) this.findElement("[type=submit]").disabled = true;
  }

  renderView(view) {
    this.view = view;
    this.state.image_id = view.image.id;
    for (const [name, { html, digest }] of Object.entries(view.panels)) {
      morphElement(this.findElement(`[data-panel="${name}"]`), html);
      this.digests[name] = digest;
    }
    this.root.classList.remove("switching");
    this.root.classList.add("drawn");
    this.findElement("[type=submit]").disabled = !view.ready;
    this.loadPreviews();
    this.scrollToProgress();
  }

  /** Scroll to the status when a submitted job starts or fails. */
  scrollToProgress() {
    const wasBusy = this.root.classList.contains("busy");
    const busy = Boolean(this.findElement(".status [data-do=stop]"));
    this.root.classList.toggle("busy", busy);
    const started = busy && this.isAwaitingStart;
    const failed = (wasBusy || this.isAwaitingStart) && this.findElement(".status .failed");
    if (!started && !failed) return;
    this.isAwaitingStart = false;
    this.findElement(failed ? ".status" : ".progress").scrollIntoView({ behavior: "smooth", block: "nearest" });
  }

  /** Return a cached promise of the data URL for `key`. Uploads have no URL, so fetching requires the client ID. */
  fetchPreview(key) {
    if (!this.previews.has(key)) {
      const response = this.gradio.server.handle_call({ client_id: getClientId(), action: "get_preview", image_id: this.state.image_id, item: key });
      const url = response.then((result) => result?.value, () => null);
      this.previews.set(key, url);
      url.then((dataUrl) => dataUrl || this.previews.delete(key)); // retried on the next render
    }
    return this.previews.get(key);
  }

  loadPreviews() {
    for (const node of this.root.querySelectorAll("[data-preview]:not([src], [href])")) {
      if (node.closest("details:not([open])")) continue;
      const key = node.dataset.preview;
      this.fetchPreview(key).then((url) => {
        if (url && node.dataset.preview === key) node.setAttribute(node.tagName === "A" ? "href" : "src", url);
      });
    }
  }

  // Errors and uploads.

  showError(text) {
    const paragraph = document.createElement("p");
    paragraph.textContent = text;
    this.findElement(".errors div").append(paragraph);
    this.findElement(".errors").hidden = false;
    this.findElement(".errors").scrollIntoView({ block: "nearest" });
  }

  clearErrors() {
    this.findElement(".errors div").replaceChildren();
    this.findElement(".errors").hidden = true;
  }

  /** Upload `file` and pass it to `action`. Return the action's value, or null on failure. */
  async uploadFile(action, file, fields = {}) {
    const maxBytes = Number(this.root.dataset.maxBytes);
    if (file.size > maxBytes) {
      this.showError(`${file.name} is over ${maxBytes / 1e6} MB; save a smaller copy.`);
      return null;
    }
    // A random name prevents identical uploads from sharing a path on the server.
    const uploaded = await this.gradio.upload(new File([file], createRandomId())).catch(() => null);
    if (!uploaded) {
      this.showError(`${file.name} could not be uploaded; add it again.`);
      return null;
    }
    return this.callAction(action, { upload: uploaded.path, text: file.name, ...fields });
  }

  async uploadImages(files) {
    this.clearErrors();
    this.root.classList.add("uploading");
    let isFirstImage = true;
    for (const file of files) {
      const imageId = await this.uploadFile("add_image", file);
      if (imageId && isFirstImage) this.selectImage(imageId);
      if (imageId) isFirstImage = false;
      this.requestPoll();
    }
    this.root.classList.remove("uploading");
  }

  // Events.

  /** Handle a click on a button with `data-do`. Subclasses add actions. */
  async handleButtonClick(action, button) {
    const { item } = button.dataset;
    if (action === "select") this.selectImage(item);
    else if (action === "show") this.findElement("[data-result]").scrollIntoView({ behavior: "smooth" });
    else if (action === "dismiss") this.clearErrors();
    else if (action === "reload") location.reload();
    else if ("queued" in button.dataset) this.enqueueAction(action, { item });
    else await this.callAction(action, { item });
    this.requestPoll();
  }

  addListeners() {
    this.form.addEventListener("input", () => this.handleEdit());
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.state.selected_method = null; // the answer goes to this run's first card
      this.handleEdit();
      this.enqueueAction("start");
      this.isAwaitingStart = true;
    });
    const status = this.findElement("[data-panel=status]");
    const handleIntersection = (entries) => status.classList.toggle("off-screen", entries.at(-1).intersectionRatio < VISIBILITY_THRESHOLD);
    new IntersectionObserver(handleIntersection, { threshold: VISIBILITY_THRESHOLD }).observe(status);
    this.root.addEventListener("click", (event) => {
      const button = event.target.closest("button[data-do]");
      if (!button) return;
      button.closest("details.menu")?.removeAttribute("open");
      this.handleButtonClick(button.dataset.do, button);
    });
    this.root.addEventListener("input", ({ target }) => {
      target.closest(".slider")?.style.setProperty("--split", `${target.value}%`);
    });
    this.root.addEventListener("toggle", () => this.loadPreviews(), true);
    this.findElement(".add input").addEventListener("change", ({ target }) => {
      this.uploadImages([...target.files]);
      target.value = "";
    });

    const handleFileTransfer = (event, transfer) => {
      if (!this.isVisible || !transfer?.files.length) return;
      event.preventDefault();
      this.uploadImages([...transfer.files]);
    };
    addEventListener("paste", (event) => handleFileTransfer(event, event.clipboardData));
    addEventListener("drop", (event) => handleFileTransfer(event, event.dataTransfer));
    addEventListener("dragover", (event) => event.preventDefault());
    addEventListener("pageshow", (event) => event.persisted && this.enqueueAction("open"));
    addEventListener("click", (event) => {
      for (const menu of this.root.querySelectorAll("details.menu[open]")) {
        if (!menu.contains(event.target)) menu.removeAttribute("open");
      }
    });
  }
}
